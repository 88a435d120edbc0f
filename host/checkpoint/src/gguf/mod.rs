//! Reads a GGUF checkpoint: one file, or all the parts of a split one.

mod cursor;
mod header;
mod metadata;
mod ollama;
mod types;

use std::path::Path;

pub(crate) use header::MAGIC;
pub use metadata::GgufMetadata;
pub(crate) use types::unsupported;

use crate::error::{CheckpointError, FormatError};
use crate::split_name::SplitName;
use crate::tensor::{FileTensors, TensorTable};
use crate::{file, limits};

/// Reads the model that `path` is, or is any part of. The metadata is that of the first part.
pub(crate) fn read(path: &Path) -> Result<(TensorTable, GgufMetadata), CheckpointError> {
    let (metadata, tensors) = read_file(path)?;
    let mut table = TensorTable::default();
    let parts = metadata.integer("split.count").unwrap_or(1).max(1).unsigned_abs();
    let parts = limits::FILES.check(parts).map_err(|reason| reason.at(path))?;
    if parts == 1 {
        table.add(metadata.file().clone(), tensors)?;
        return Ok((table, metadata));
    }

    let name = path.file_name().and_then(|name| name.to_str()).and_then(SplitName::parse);
    let name = name.ok_or_else(|| FormatError::RenamedPart { parts }.at(path))?;
    let mut add_part = |part: usize| {
        let path = path.with_file_name(name.sibling(part));
        if !file::is_listed(&path) {
            return Err(FormatError::MissingPart { part, parts }.at(&path));
        }
        let (metadata, tensors) = read_file(&path)?;
        let stated = (metadata.integer("split.no"), metadata.integer("split.count"));
        if stated != (Some(part as i64 - 1), Some(parts as i64)) {
            return Err(FormatError::WrongPart { part, parts }.at(&path));
        }
        table.add(metadata.file().clone(), tensors)?;
        Ok(metadata)
    };
    let first = add_part(1)?;
    for part in 2..=parts {
        add_part(part)?;
    }

    let found = table.tensors.len();
    match first.integer("split.tensors.count") {
        Some(stated) if stated != found as i64 => {
            let cause = format!("it counts {stated} tensors, but its parts hold {found}");
            Err(FormatError::Header(cause).at(&first.file().path))
        }
        _ => Ok((table, first)),
    }
}

/// Whether `path` is a GGUF file whose header says that it only goes with a model.
pub(crate) fn is_companion(path: &Path) -> bool {
    read_file(path).is_ok_and(|(metadata, _)| {
        matches!(metadata.string("general.type"), Some("mmproj" | "imatrix"))
            || matches!(
                metadata.string("general.architecture"),
                Some("clip" | "eagle3" | "dflash" | "gemma4-assistant")
            )
    })
}

/// The tensors of one file, be it a part of a split model or not.
pub(crate) fn read_part(path: &Path) -> Result<TensorTable, CheckpointError> {
    let (metadata, tensors) = read_file(path)?;
    let mut table = TensorTable::default();
    table.add(metadata.file().clone(), tensors)?;
    Ok(table)
}

/// Reads to the end of a header, or to its first format error.
#[cfg(feature = "hub")]
pub(crate) fn skip_header(reader: impl std::io::Read, file_bytes: u64) {
    let _ = header::parse(reader, file_bytes);
}

fn read_file(path: &Path) -> Result<(GgufMetadata, FileTensors), CheckpointError> {
    let (file, header) = file::parse(path, |reader, file| header::parse(reader, file.bytes))?;
    Ok((GgufMetadata::new(file, header.values), header.tensors))
}
