//! The flags of the prefix cache on disk.

use std::path::PathBuf;

use forebay_shared::size::Size;

use crate::Options;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Prefix cache")]
pub(super) struct PrefixCacheFlags {
    /// Keep computed prompts in this folder, so that a later run does not compute their start again
    #[arg(long, value_name = "DIR")]
    prefix_cache: Option<PathBuf>,
    /// A cap on that folder; the least recently used goes first [default: 8GiB]
    #[arg(long, value_name = "SIZE", requires = "prefix_cache")]
    prefix_cache_size: Option<Size>,
}

impl PrefixCacheFlags {
    pub fn apply(&self, options: Options) -> Options {
        Options {
            prefix_cache: self.prefix_cache.clone(),
            prefix_cache_size: self.prefix_cache_size.map(|size| size.0),
            ..options
        }
    }
}
