//! The names of a checkpoint's shards.

/// A file name of the form `STEM-00002-of-00003.EXTENSION`, which both formats use for parts.
#[derive(Clone, Copy)]
pub(crate) struct SplitName<'a> {
    pub stem: &'a str,
    pub parts: usize,
    extension: &'a str,
}

impl<'a> SplitName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (name, extension) = name.rsplit_once('.')?;
        let (name, parts) = name.rsplit_once("-of-")?;
        let (stem, part) = name.rsplit_once('-')?;
        part.parse::<usize>().ok()?;
        Some(Self { stem, parts: parts.parse().ok()?, extension })
    }

    /// The name of another part, counted from 1.
    pub fn sibling(self, part: usize) -> String {
        format!("{}-{part:05}-of-{:05}.{}", self.stem, self.parts, self.extension)
    }
}
