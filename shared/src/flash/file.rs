//! The file that an emulated board boots: a whole flash, or one image for a board without flash.

use std::fs::{File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::prelude::rust_2024::*;
use std::{io, vec};

#[deprecated(note = "renamed to `ImageFileError`")]
pub use self::ImageFileError as Defect;
use super::{FlashError, FlashMap, FlashScan, FlashSlotState, ImageHeader, PAGE, Target};
use crate::description::{BoardFile, Description};
use crate::device::{UPDATABLE_WIRE_VERSIONS, WIRE_VERSION};

/// Far above any firmware, and low enough to read whole.
const MAX_IMAGE_BYTES: u64 = 16 << 20;

/// Why a file cannot be booted or installed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImageFileError {
    /// It cannot be read.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// It is damaged, or something else altogether.
    #[error("{0}")]
    Flash(#[from] FlashError),
    /// It names this other board.
    #[error("it holds firmware for board {0}")]
    OtherBoard(String),
    /// The board's description has changed since it was built.
    #[error("it was built for another memory map or flash layout")]
    Outdated,
    /// It is a flash with two damaged slots.
    #[error("{}", FlashError::NothingToBoot)]
    Unbootable,
    /// It is from a release whose protocol this host does not know.
    #[error("its firmware speaks wire version {0}, and this host {WIRE_VERSION}")]
    Wire(u32),
    /// An image was wanted.
    #[error("it is a whole flash, not a single image")]
    NotSingle,
    /// A flash was wanted.
    #[error("it is a single image, not a whole flash")]
    NotWhole,
}

/// A header and the payload that it vouches for.
#[derive(Clone, Debug)]
pub struct Image {
    /// What it says of itself.
    pub header: ImageHeader,
    /// The firmware.
    pub payload: Vec<u8>,
}

/// What a file holds.
#[derive(Clone, Debug)]
pub enum Contents {
    /// One image.
    Image(Image),
    /// A bootloader and two slots.
    Flash(FlashMap, Box<FlashScan>),
}

/// Opens a file beside other readers, or as its one writer. `None` if it is in use.
pub fn lock(path: &Path, writable: bool) -> io::Result<Option<File>> {
    let file = open_regular(path, writable)?;
    match if writable { file.try_lock() } else { file.try_lock_shared() } {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn open_regular(path: &Path, writable: bool) -> io::Result<File> {
    // Opening a pipe would hang.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::options().read(true).write(writable).open(path)
}

impl Image {
    /// The image as it is stored.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.header.to_page()[..], &self.payload].concat()
    }

    /// Whether it runs on `board`, and speaks a wire version that this host can update.
    pub fn check(&self, board: &Description) -> Result<(), ImageFileError> {
        check_header(&self.header, &board.target())
    }

    /// As [`check`](Self::check), for a board that may have a `[rom]`.
    pub fn check_for(&self, board: &BoardFile) -> Result<(), ImageFileError> {
        check_header(&self.header, &board.target())
    }

    /// As [`check`](Self::check), for a board of which only the name is known. It checks the rest.
    pub fn check_name(&self, board: &str) -> Result<(), ImageFileError> {
        if self.header.board() != board {
            return Err(ImageFileError::OtherBoard(self.header.board().to_owned()));
        }
        check_wire_version(&self.header)
    }

    /// Reads a file that holds one image.
    pub fn open(path: &Path) -> Result<Self, ImageFileError> {
        match Contents::open(path)? {
            Contents::Image(image) => Ok(image),
            Contents::Flash(..) => Err(ImageFileError::NotSingle),
        }
    }
}

impl Contents {
    /// Reads a file, and checks every image in it.
    pub fn open(path: &Path) -> Result<Self, ImageFileError> {
        Self::read(&open_regular(path, false)?)
    }

    /// As [`open`](Self::open).
    pub fn read(file: &File) -> Result<Self, ImageFileError> {
        let bytes = file.metadata()?.len();
        let page = |offset: u64| {
            let mut page = [0; PAGE];
            file.read_exact_at(&mut page, offset).map(|()| page)
        };
        let last = bytes.checked_sub(PAGE as u64).ok_or(FlashError::NotAnImage)?;
        if page(0)?.starts_with(&ImageHeader::MAGIC) {
            let mut image = vec![0; bytes.min(MAX_IMAGE_BYTES) as usize];
            file.read_exact_at(&mut image, 0)?;
            let (header, payload) = ImageHeader::split(&image)?;
            return Ok(Self::Image(Image { header, payload: payload.to_vec() }));
        }
        let map = FlashMap::from_page(&page(last)?)?;
        if u64::from(map.bytes) != bytes {
            return Err(FlashError::Checksum.into());
        }
        let scan = FlashScan::new(&map, &mut |at| page(at.into()).or(Err(FlashError::Device(at))));
        Ok(Self::Flash(map, Box::new(scan)))
    }

    /// Whether `board` boots from this into a firmware that this host can at least update.
    pub fn check(&self, board: &Description) -> Result<(), ImageFileError> {
        self.check_against(board, &board.target())
    }

    /// As [`check`](Self::check), for a board that may have a `[rom]`.
    pub fn check_for(&self, board: &BoardFile) -> Result<(), ImageFileError> {
        self.check_against(board, &board.target())
    }

    fn check_against(
        &self,
        board: &Description,
        target: &Target<'_>,
    ) -> Result<(), ImageFileError> {
        let header = match self {
            Self::Image(image) => image.header,
            Self::Flash(_, scan) => {
                let settled = scan.newest(FlashSlotState::Confirmed).or(scan.any());
                settled.ok_or(ImageFileError::Unbootable)?.header
            }
        };
        check_header(&header, target)?;
        match (self, &board.flash) {
            (Self::Image(_), Some(_)) => Err(ImageFileError::NotWhole),
            (Self::Flash(..), None) => Err(ImageFileError::NotSingle),
            (Self::Flash(map, _), Some(flash)) if *map != flash.map() => {
                Err(ImageFileError::Outdated)
            }
            _ => Ok(()),
        }
    }
}

fn check_header(header: &ImageHeader, target: &Target<'_>) -> Result<(), ImageFileError> {
    match header.check(target) {
        Err(FlashError::OtherBoard) => Err(ImageFileError::OtherBoard(header.board().to_owned())),
        Err(_) => Err(ImageFileError::Outdated),
        Ok(()) => check_wire_version(header),
    }
}

fn check_wire_version(header: &ImageHeader) -> Result<(), ImageFileError> {
    let is_known = UPDATABLE_WIRE_VERSIONS.contains(&header.wire_version);
    is_known.then_some(()).ok_or(ImageFileError::Wire(header.wire_version))
}
