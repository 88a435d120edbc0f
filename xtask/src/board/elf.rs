//! Reads a linked program: its bytes as they lie in memory, its sizes, and its lines of source.

use std::fmt::Write;
use std::ops::Range;

use addr2line::gimli::{Dwarf, EndianSlice, LittleEndian};
use anyhow::{Context, Result};
use object::{Object, ObjectSection, ObjectSymbol};

/// The sections that an image holds, as the linker script orders them.
const LOADED: [&str; 3] = [".text", ".rodata", ".data"];

pub struct Program {
    pub elf: Vec<u8>,
    /// What is put in RAM or ROM, and entered at its start.
    pub raw: Vec<u8>,
}

impl Program {
    pub fn new(elf: Vec<u8>) -> Result<Self> {
        let file = object::File::parse(&*elf)?;
        let mut raw = Vec::new();
        for section in LOADED.iter().filter_map(|name| file.section_by_name(name)) {
            // The data of an image in ROM is stored after the constants, and runs elsewhere.
            let stored =
                file.symbol_by_name("__data_stored").filter(|_| section.name() == Ok(".data"));
            let offset =
                stored.map_or(section.address(), |it| it.address()).checked_sub(start(&file));
            raw.resize(offset.context("the program does not start with its code")? as usize, 0);
            raw.extend(section.data()?);
        }
        Ok(Self { elf, raw })
    }

    pub fn section_bytes(&self, name: &str) -> u64 {
        let file = object::File::parse(&*self.elf).ok();
        file.and_then(|file| file.section_by_name(name).map(|it| it.size())).unwrap_or(0)
    }

    /// How much of a memory it takes, padding included.
    pub fn bytes_within(&self, memory: Range<u64>) -> u64 {
        let Ok(file) = object::File::parse(&*self.elf) else { return 0 };
        let names = LOADED.iter().chain(&[".bss", ".stacks"]);
        let sections = names.filter_map(|name| file.section_by_name(name));
        let inside = sections.filter(|section| memory.contains(&section.address()));
        inside.map(|it| it.address() + it.size() - memory.start).max().unwrap_or(0)
    }

    /// A line `ADDRESS FILE:LINE` wherever the place in the source changes.
    pub fn line_table(&self) -> Result<String> {
        let file = object::File::parse(&*self.elf)?;
        let dwarf = Dwarf::load(|id| {
            let bytes = file.section_by_name(id.name()).map_or(Ok(&[][..]), |it| it.data());
            bytes.map(|bytes| EndianSlice::new(bytes, LittleEndian))
        })?;
        let context = addr2line::Context::from_dwarf(dwarf)?;
        let code = start(&file)..start(&file) + self.section_bytes(".text");
        let mut table = String::new();
        let mut last = None;
        for address in code.step_by(2) {
            let mut frames = context.find_frames(address).skip_all_loads()?;
            let mut place = None;
            // Code that was inlined from Rust's own library counts as its caller's.
            while let Some(frame) = frames.next()? {
                place = frame.location.and_then(|it| it.file.zip(it.line)).or(place);
                if place.is_some_and(|(file, _)| !file.contains("/library/")) {
                    break;
                }
            }
            if last.replace(place) != Some(place) {
                let (file, line) = place.unwrap_or(("?", 0));
                writeln!(table, "{address:x} {file}:{line}")?;
            }
        }
        Ok(table)
    }
}

/// The first address of an image. That is its entry, or on a Cortex-M its vector table.
fn start(file: &object::File) -> u64 {
    file.section_by_name(".text").map_or(file.entry(), |text| text.address())
}
