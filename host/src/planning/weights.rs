//! Where the weights of a caller's graph come from.
//!
//! The pager reads only files. So weights in memory are copied to an unlinked one, and then stream
//! under a cap like any others.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use forebay_os::{FileIdentity, WeightFile, platform};
use forebay_planner::graph::{self, Location};
use forebay_shared::plan::BLOCK_BYTES;

use super::WeightType;
use super::graph::{Graph, MAX_SIZE, Weight};
use crate::Error;
use crate::training::Element;

/// A copy is flushed in pieces of this size, so that the page cache stays out of the budget.
const COPY_BYTES: usize = 4 << 20;

/// The contents of a graph's weights, each in the layout of its [`WeightType`]. They are checked
/// when a [`Runner`](super::Runner) starts. Of two sources for one weight the later counts.
#[derive(Clone, Default)]
#[must_use]
pub struct Weights<'a> {
    file: Option<PathBuf>,
    sources: Vec<(Weight, Source<'a>)>,
}

#[derive(Clone)]
enum Source<'a> {
    /// With the type of its elements, if the caller's slice had one.
    Memory(&'a [u8], Option<WeightType>),
    File(PathBuf, Range<u64>),
}

impl<'a> Weights<'a> {
    /// The file for every weight that has no source of its own, at the offset that it was declared
    /// with. It is read in place, and must not change while the runner lives.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: Some(path.into()), ..self }
    }

    /// One weight from these bytes of a file, which is read in place too.
    pub fn file_range(self, weight: Weight, path: impl Into<PathBuf>, bytes: Range<u64>) -> Self {
        self.with(weight, Source::File(path.into(), bytes))
    }

    /// One weight of any type from memory, which the runner copies when it starts.
    pub fn bytes(self, weight: Weight, bytes: &'a [u8]) -> Self {
        self.with(weight, Source::Memory(bytes, None))
    }

    /// The same for a float weight, which must have been declared with the type of `values`.
    pub fn values<T: Element>(self, weight: Weight, values: &'a [T]) -> Self {
        self.with(weight, Source::Memory(bytemuck::cast_slice(values), Some(T::TYPE)))
    }

    fn with(mut self, weight: Weight, source: Source<'a>) -> Self {
        self.sources.push((weight, source));
        self
    }

    /// Checks every weight that `graph` uses, and finds it a place in a file.
    pub(super) fn locate(&self, graph: &Graph, spill_dir: Option<&Path>) -> Result<Located, Error> {
        let mut sources = vec![None; graph.ir.weights.len()];
        for (weight, source) in &self.sources {
            if weight.builder != graph.builder {
                return Err(Error::usage(
                    "one of the weights was declared for another graph\ngive only those of the builder that made this one",
                ));
            }
            sources[weight.id.index()] = Some(source);
        }

        let mut ir = graph.ir.clone();
        let mut files = Files::default();
        for &id in &graph.used_weights {
            let weight = &mut ir.weights[id as usize];
            check_shape(weight)?;
            let declared = weight.matrices[0].data.offset;
            weight.matrices[0].data = match (sources[id as usize], &self.file) {
                (Some(&Source::Memory(bytes, ty)), _) => {
                    check_type(weight, ty)?;
                    check_bytes(weight, bytes.len() as u64)?;
                    files.copy(bytes, spill_dir)?
                }
                (Some(Source::File(path, range)), _) => {
                    check_bytes(weight, range.end.saturating_sub(range.start))?;
                    files.find(weight, path, range.start)?
                }
                (None, Some(path)) => files.find(weight, path, declared)?,
                (None, None) => {
                    return Err(Error::usage(format!(
                        "weight {} has no contents\ngive it bytes, values or a range of a file",
                        weight.name
                    )));
                }
            };
        }
        Ok(Located { ir, files: files.listed, copies: files.copies.map(|copies| copies.file) })
    }
}

impl fmt::Debug for Weights<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut weights = f.debug_struct("Weights");
        weights.field("file", &self.file).field("sources", &self.sources.len()).finish()
    }
}

/// A graph whose weights all lie in `files`.
pub(super) struct Located {
    pub ir: graph::Graph,
    pub files: Vec<WeightFile>,
    /// One of those, which has no name and lives as long as this descriptor.
    pub copies: Option<File>,
}

#[derive(Default)]
struct Files<'a> {
    listed: Vec<WeightFile>,
    numbers: HashMap<&'a Path, usize>,
    copies: Option<Copies>,
}

/// The file that weights in memory are copied to.
struct Copies {
    file: File,
    folder: PathBuf,
    /// Its place in the list.
    number: usize,
}

impl<'a> Files<'a> {
    fn find(
        &mut self,
        weight: &graph::Weight,
        path: &'a Path,
        offset: u64,
    ) -> Result<Location, Error> {
        let number = *self.numbers.entry(path).or_insert(self.listed.len());
        if number == self.listed.len() {
            let metadata = fs::metadata(path).map_err(Error::file("open", path))?;
            if !metadata.is_file() {
                return Err(Error::usage(format!("{} is not a regular file", path.display())));
            }
            let identity = FileIdentity::of(&metadata);
            self.listed.push(WeightFile { path: path.to_owned(), identity });
        }
        let end = offset.saturating_add(weight.bytes());
        let length = self.listed[number].identity.bytes;
        if end > length {
            return Err(Error::usage(format!(
                "weight {} lies at bytes {offset}..{end} of {}, which has only {length}",
                weight.name,
                path.display()
            )));
        }
        Ok(Location { file: number, offset })
    }

    fn copy(&mut self, bytes: &[u8], spill_dir: Option<&Path>) -> Result<Location, Error> {
        let copies = match &mut self.copies {
            Some(copies) => copies,
            none => none.insert(Copies::create(spill_dir, &mut self.listed)?),
        };
        let listed = &mut self.listed[copies.number];
        let offset = listed.identity.bytes.next_multiple_of(BLOCK_BYTES);
        let written = copies.write(bytes, offset);
        listed.identity = written.map_err(Error::file("copy weights to", &copies.folder))?;
        Ok(Location { file: copies.number, offset })
    }
}

impl Copies {
    fn create(spill_dir: Option<&Path>, listed: &mut Vec<WeightFile>) -> Result<Self, Error> {
        // A file in RAM would not keep to the cap.
        let mut usual = [env::temp_dir(), "/var/tmp".into()].into_iter();
        let on_disk = usual.find(|folder| folder.is_dir() && !platform::is_in_memory(folder));
        let folder = spill_dir.map(Path::to_owned).or(on_disk).unwrap_or_else(env::temp_dir);
        let opened = platform::unlinked_file(&folder).and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = opened.map_err(Error::file("copy weights to", &folder))?;
        let path = format!("/dev/fd/{}", file.as_raw_fd()).into();
        listed.push(WeightFile { path, identity: FileIdentity::of(&metadata) });
        Ok(Self { file, folder, number: listed.len() - 1 })
    }

    fn write(&self, bytes: &[u8], offset: u64) -> std::io::Result<FileIdentity> {
        for (piece, at) in bytes.chunks(COPY_BYTES).zip((offset..).step_by(COPY_BYTES)) {
            self.file.write_all_at(piece, at)?;
            let end = at + piece.len() as u64;
            if at / COPY_BYTES as u64 != end / COPY_BYTES as u64 {
                self.file.sync_data()?;
                platform::drop_cached(&self.file, 0, end);
            }
        }
        Ok(FileIdentity::of(&self.file.metadata()?))
    }
}

fn check_shape(weight: &graph::Weight) -> Result<(), Error> {
    let graph::Weight { name, ty, rows, columns, .. } = weight;
    let block = ty.block_weights() as u32;
    if [rows, columns].iter().all(|size| (1..=MAX_SIZE).contains(size)) && columns % block == 0 {
        return Ok(());
    }
    Err(Error::usage(format!(
        "weight {name} cannot have the shape [{rows}, {columns}]\ngive 1 to {MAX_SIZE} of each, with columns in multiples of {block} for {ty}"
    )))
}

fn check_type(weight: &graph::Weight, given: Option<WeightType>) -> Result<(), Error> {
    match given {
        Some(given) if given != weight.ty => Err(Error::usage(format!(
            "weight {} was declared as {}, and was given values of {given}",
            weight.name, weight.ty
        ))),
        _ => Ok(()),
    }
}

fn check_bytes(weight: &graph::Weight, given: u64) -> Result<(), Error> {
    let graph::Weight { name, ty, rows, columns, .. } = weight;
    let bytes = weight.bytes();
    if given == bytes {
        return Ok(());
    }
    Err(Error::usage(format!(
        "weight {name} was given {given} bytes, and [{rows}, {columns}] of {ty} takes {bytes}"
    )))
}
