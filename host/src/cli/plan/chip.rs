//! `plan --chip`, which is deprecated for a `board.toml` with `[rates]`: a hypothetical chip from a
//! TOML file of its own, and a roofline of a whole token.

use std::num::NonZeroU16;
use std::path::Path;
use std::{fs, io};

use forebay_driver::device::BoardSpec;
use forebay_planner::PlanRequest;
use forebay_shared::size::{MIB, Size};
use serde::Deserialize;

use super::speed::Roofline;
use crate::session::budget::{self, default_memory};
use crate::{Error, Model, Options};

/// Far from overflowing any sum.
const MAX_BYTES: u64 = 1 << 50;

pub(super) struct ChipFile {
    pub name: String,
    cores: u32,
    sram: u64,
    hbm: u64,
    host_memory: Option<u64>,
    pub rates: Roofline,
    /// Bytes a second.
    pub disk: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    name: Option<String>,
    cores: NonZeroU16,
    sram: Bytes,
    hbm: Bytes,
    host_memory: Option<Bytes>,
    sram_bandwidth: Option<Bandwidth>,
    hbm_bandwidth: Option<Bandwidth>,
    link_bandwidth: Bandwidth,
    disk_bandwidth: Option<Bandwidth>,
    operations_per_second: f64,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "write a whole number of bytes, or text such as \"32MiB\" or \"800GB/s\""
)]
enum NumberOrText {
    Number(u64),
    Text(String),
}

#[derive(Deserialize)]
#[serde(try_from = "NumberOrText")]
struct Bytes(u64);

#[derive(Deserialize)]
#[serde(try_from = "NumberOrText")]
struct Bandwidth(f64);

impl TryFrom<NumberOrText> for Bytes {
    type Error = String;

    fn try_from(value: NumberOrText) -> Result<Self, String> {
        let text = match value {
            NumberOrText::Number(bytes) => bytes.to_string(),
            NumberOrText::Text(text) => text,
        };
        match text.parse() {
            Ok(Size(bytes)) if bytes < MAX_BYTES => Ok(Self(bytes)),
            Ok(_) => Err("no chip has this much".to_owned()),
            Err(error) => Err(error.to_string()),
        }
    }
}

impl TryFrom<NumberOrText> for Bandwidth {
    type Error = &'static str;

    fn try_from(value: NumberOrText) -> Result<Self, Self::Error> {
        let bytes = match value {
            NumberOrText::Number(bytes) => Some(bytes),
            // `Gb/s` is bits to whoever writes it, so the B must be a capital.
            NumberOrText::Text(text) => (text.trim().strip_suffix("/s"))
                .filter(|size| size.ends_with('B'))
                .and_then(|size| Some(size.parse::<Size>().ok()?.0)),
        };
        let rate = bytes.filter(|&bytes| bytes > 0).map(|bytes| Self(bytes as f64));
        rate.ok_or("write a bandwidth above 0 in bytes, like \"800GB/s\"")
    }
}

impl ChipFile {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let read = || {
            let found = fs::metadata(path)?;
            if !found.is_file() || found.len() > MIB {
                return Err(io::Error::other("it is not a small TOML file"));
            }
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            Self::parse(&fs::read_to_string(path)?, &stem).map_err(io::Error::other)
        };
        read().map_err(Error::file("read the chip", path))
    }

    fn parse(text: &str, default_name: &str) -> Result<Self, String> {
        let keys: Keys = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line =
                (!before.is_empty()).then(|| format!("line {}: ", before.split('\n').count()));
            format!("{}{}", line.unwrap_or_default(), error.message())
        })?;
        if !(1.0..f64::INFINITY).contains(&keys.operations_per_second) {
            return Err("operations_per_second must be a number above 0, like 100e12".to_owned());
        }
        if keys.hbm.0 > 0 && keys.hbm_bandwidth.is_none() {
            return Err("a chip with HBM needs `hbm_bandwidth`".to_owned());
        }
        let banks =
            [keys.sram_bandwidth, keys.hbm_bandwidth].map(|it| it.map_or(f64::INFINITY, |it| it.0));
        Ok(Self {
            name: keys.name.unwrap_or_else(|| default_name.to_owned()),
            cores: keys.cores.get().into(),
            sram: keys.sram.0,
            hbm: keys.hbm.0,
            host_memory: keys.host_memory.map(|bytes| bytes.0),
            rates: Roofline {
                banks,
                link: keys.link_bandwidth.0,
                operations: keys.operations_per_second,
            },
            disk: keys.disk_bandwidth.map(|rate| rate.0),
        })
    }

    /// Flags win over the file. The chips' memories come on top of the host's.
    pub fn budget(
        &self,
        model: &Model,
        options: &Options,
        board: &BoardSpec,
    ) -> Result<PlanRequest, Error> {
        let sram = options.sram.unwrap_or(self.sram);
        let hbm = options.hbm.unwrap_or(self.hbm);
        let memory = match options.memory {
            Some(memory) => memory,
            None => {
                let chips = (sram + hbm).saturating_mul(options.chips.unwrap_or(1).into());
                self.host_memory.map_or_else(default_memory, Ok)? + chips.min(MAX_BYTES)
            }
        };
        let sized = options.clone().memory(memory).sram(sram).hbm(hbm);
        let request = budget::for_model(model, &sized, board)?;
        Ok(PlanRequest { cores: options.cores.unwrap_or(self.cores), ..request })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXAMPLE: &str = include_str!("../../../examples/chip.toml");

    #[test]
    fn a_bad_key_or_value_is_refused_with_its_line() {
        for (old, new, expected) in [
            ("cores = 16", "cores = 0", "line 3: "),
            ("cores = 16", "core = 16", "line 3: unknown field `core`"),
            ("cores = 16", "", "missing field `cores`"),
            ("\"32MiB\"", "\"32 parsecs\"", "line 4: write a size"),
            ("\"32MiB\"", "-1", "line 4: write a whole number"),
            ("\"800GB/s\"", "\"800Gb/s\"", "write a bandwidth"),
            ("\"800GB/s\"", "0", "write a bandwidth"),
            ("hbm_bandwidth", "# hbm_bandwidth", "needs `hbm_bandwidth`"),
            ("100e12", "nan", "operations_per_second"),
        ] {
            let error = ChipFile::parse(&EXAMPLE.replace(old, new), "").err().unwrap();
            assert!(error.contains(expected), "{new}: {error}");
        }
    }
}
