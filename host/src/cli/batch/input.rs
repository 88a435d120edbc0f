//! Reads a batch line by line, and tokenizes all of it into a [`Queue`] before the board starts. So a
//! bad line is found before any work is done, and the tokenizer takes no memory from the weights.
//!
//! The lines pass twice: their syntax is checked before a model is downloaded or opened. A pipe
//! cannot be read again, so the second pass reads a [`Spool`].

use std::fmt::Display;
use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use forebay_shared::size::Size;

use super::fields::Fields;
use super::queue::{Entry, Queue, QueueWriter};
use super::requests::{Requests, Shared};
use super::spool::{Spool, SpoolSpace};
use super::{sort, spool};
use crate::chat::parsed_bytes;
use crate::cli::flags::check_fits;
use crate::cli::run_flags::RunFlags;
use crate::cli::text_file::TextFile;
use crate::cli::text_room::with_template;
use crate::session::budget::text_room;
use crate::{Error, Model, Options};

/// Some millions of tokens.
const MAX_LINE_BYTES: usize = 16 << 20;
/// As JSON.
pub(super) const MAX_ID_BYTES: usize = 16 << 10;
/// What the queue and its index take while they are written.
const QUEUE_BYTES: usize = sort::RUN_BYTES + 2 * spool::BUFFER_BYTES;

pub(super) fn line_error(path: &Path, line: usize, cause: impl Display) -> Error {
    Error::file("use", path)(io::Error::other(format!("line {line}: {cause}")))
}

/// A line that is not blank.
pub(super) struct Line {
    pub number: usize,
    pub fields: Fields,
    /// Its text, if it must be read again when its turn comes.
    pub source: Option<String>,
    /// The memory that is left beside it.
    pub room: usize,
}

/// One reading of all the lines.
struct Pass<'a> {
    path: &'a Path,
    space: &'a SpoolSpace,
    /// For one line, less what the spools come to hold meanwhile.
    room: usize,
    /// Whether the flags constrain the text of every answer.
    constrains_all: bool,
}

impl Pass<'_> {
    /// Parses each line of `text`, and hands it to `visit`. All the text goes to `copy`.
    fn for_each_line(
        &self,
        mut text: impl BufRead,
        mut copy: impl Write,
        mut visit: impl FnMut(Line) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { path, space, .. } = *self;
        let with_spools = self.room + space.held_bytes();
        let room = || with_spools.saturating_sub(space.held_bytes());
        for number in 1.. {
            // A line's fields take up to three times its size while they are parsed.
            let max_bytes = MAX_LINE_BYTES.min(room() / 4);
            let refuse = |cause: &dyn Display| line_error(path, number, cause);
            let mut line = Vec::new();
            let read = text.by_ref().take(max_bytes as u64 + 1).read_until(b'\n', &mut line);
            if read.map_err(Error::file("read", path))? == 0 {
                break;
            }
            copy.write_all(&line).map_err(Error::file("use", path))?;
            line.pop_if(|last| *last == b'\n');
            if line.len() > max_bytes {
                let advice = if max_bytes < MAX_LINE_BYTES { ", or raise --memory" } else { "" };
                let limit = Size(max_bytes as u64);
                return Err(refuse(&format_args!("it is longer than {limit}\nshorten it{advice}")));
            }
            if String::from_utf8_lossy(&line).trim().is_empty() {
                continue;
            }
            let parsed = parsed_bytes(&line);
            line.shrink_to_fit();
            if line.len() + parsed > room() {
                return Err(refuse(
                    &"its values do not fit in the budget\nshorten it, or raise --memory",
                ));
            }
            let fields = Fields::parse(&line).map_err(|cause| {
                let example = r#"{"prompt": "Hi"}"#;
                refuse(&format_args!("{cause}\nwrite one object on each line, such as {example}"))
            })?;
            let is_kept = self.constrains_all || fields.has_constraints();
            let source = String::from_utf8(line).ok().filter(|_| is_kept);
            let room = room() - parsed - source.as_ref().map_or(0, String::len);
            visit(Line { number, fields, source, room })?;
        }
        Ok(())
    }
}

/// A batch whose syntax is right.
pub(super) struct Lines<'a> {
    pass: Pass<'a>,
    shared: Shared,
    text: Spool<'a>,
    /// Whether any line needs the tokenizer.
    has_text: bool,
}

impl<'a> Lines<'a> {
    pub fn read(path: &'a Path, space: &'a SpoolSpace, args: &RunFlags) -> Result<Self, Error> {
        let memory = args.model.options().memory;
        let shared = Shared {
            system: args.system.read(memory)?,
            constraints: args.constraints.read(memory)?,
        };
        let constrains_all = shared.constraints.are_on_text();
        let pass = Pass { path, space, room: text_room(memory)? - QUEUE_BYTES, constrains_all };
        let file = TextFile::open(path).map_err(Error::file("read", path))?;
        let mut text = Spool::new(space);
        let mut has_text = constrains_all;
        let mut is_empty = true;
        pass.for_each_line(file, &mut text, |line| {
            has_text |= line.fields.tokens.is_none() || line.fields.constrains_text();
            is_empty = false;
            Ok(())
        })?;
        if is_empty {
            return Err(Error::file("use", path)(io::Error::other("it has no prompts")));
        }
        text.sync().map_err(Error::file("use", path))?;
        Ok(Self { pass, shared, text, has_text })
    }

    pub fn encode(
        self,
        args: &'a RunFlags,
        model: &'a Model,
    ) -> Result<(Queue<'a>, Requests<'a>), Error> {
        let Self { pass, shared, text, has_text } = self;
        let Pass { path, space, .. } = pass;
        let reserved_bytes = space.held_bytes() as u64;
        let minimal = Options { reserved_bytes, ..args.model.minimal_options() };
        if reserved_bytes > 0 {
            // The tokenizer loads beside the lines.
            check_fits(model, &minimal)?;
        }
        let mut requests = Requests::new(args, model, shared, has_text)?;
        let template_bytes = if has_text { requests.template_bytes() } else { 0 };
        let room = with_template(model, &minimal, template_bytes + QUEUE_BYTES)? - QUEUE_BYTES;

        let mut queue = QueueWriter::new(space);
        Pass { room, ..pass }.for_each_line(text.reader(0), io::sink(), |line| {
            let number = line.number;
            let entry = requests.entry(line).map_err(|error| line_error(path, number, error))?;
            if entry.id.len() > MAX_ID_BYTES {
                let limit = Size(MAX_ID_BYTES as u64);
                let cause = format_args!("its id is longer than {limit}\nshorten it");
                return Err(line_error(path, number, cause));
            }
            queue.push(&entry).map_err(Error::file("use", path))
        })?;
        requests.drop_unused_tokenizer();
        drop(text);

        let queue = queue.finish().map_err(Error::file("use", path))?;
        if let Some([first, second]) = queue.repeated_id().map_err(Error::file("use", path))? {
            let Entry { line, id, .. } = first;
            let cause = format_args!("line {line} has the id {id} too\ngive each its own");
            return Err(line_error(path, second.line, cause));
        }
        Ok((queue, requests))
    }
}
