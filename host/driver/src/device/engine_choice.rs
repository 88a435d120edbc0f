//! The user's choice of a matrix engine, by the names that `--engine` takes.

use std::fmt;
use std::str::FromStr;

use forebay_shared::device::{Capabilities, EngineCapabilities};

use super::error::DeviceError;

/// Which matrix engine a board's GEMMs go to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EngineChoice {
    /// The board's own engine if it has one, else the cores.
    #[default]
    Auto,
    /// None: the cores do everything.
    Cpu,
    /// A GPU on the native board, by its number in `forebay devices`, or else the best one.
    Vulkan(Option<usize>),
    /// The board's own engine, which it must have.
    Board,
    /// The same, and it must have this name, such as `sme`.
    Named(String),
}

impl EngineChoice {
    /// The engine to use on a board with these `capabilities`. Errors call it `board`.
    pub(super) fn pick(
        &self,
        board: &str,
        capabilities: &Capabilities,
    ) -> Result<Option<EngineCapabilities>, DeviceError> {
        let stated = capabilities.engine().copied();
        // The rest of a name is its variant, as in `sme-512`.
        let is_named = |engine: &EngineCapabilities, name: &str| {
            let rest = engine.name().strip_prefix(name);
            rest.is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
        };
        match (self, stated) {
            (Self::Cpu, _) => Ok(None),
            (Self::Auto, _) | (Self::Board | Self::Vulkan(_), Some(_)) => Ok(stated),
            (Self::Named(name), Some(engine)) if is_named(&engine, name) => Ok(stated),
            _ => Err(DeviceError::NoEngine {
                board: board.to_owned(),
                asked: self.to_string(),
                has: stated.map(|engine| engine.name().to_owned()),
            }),
        }
    }
}

impl FromStr for EngineChoice {
    type Err = DeviceError;

    fn from_str(name: &str) -> Result<Self, DeviceError> {
        let unknown = || DeviceError::UnknownEngine { name: name.to_owned() };
        Ok(match name {
            "" => return Err(unknown()),
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "board" => Self::Board,
            "vulkan" => Self::Vulkan(None),
            _ => match name.strip_prefix("vulkan:") {
                Some(number) => Self::Vulkan(Some(number.parse().map_err(|_| unknown())?)),
                None => Self::Named(name.to_owned()),
            },
        })
    }
}

impl fmt::Display for EngineChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Vulkan(None) => f.write_str("vulkan"),
            Self::Vulkan(Some(number)) => write!(f, "vulkan:{number}"),
            Self::Board => f.write_str("board"),
            Self::Named(name) => f.write_str(name),
        }
    }
}
