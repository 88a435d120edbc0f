//! `[rom]`: a memory-mapped flash or a ROM, from which the firmware executes in place.

use serde::Deserialize;

use super::Extent;

/// Where the image lies, and is entered. Its code and constants stay there, and only its data is
/// copied to RAM.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rom {
    /// The image's first address.
    pub start: u64,
    /// The room for it.
    pub bytes: u64,
}

impl Rom {
    /// Its addresses.
    pub fn extent(&self) -> Extent {
        Extent { start: self.start, bytes: self.bytes }
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::{String, ToString};
    use std::format;

    use super::super::BoardFile;
    use crate::flash::{FlashError, ImageHeader};

    const ONE_CORE: &str =
        include_str!("../../../examples/released/boards/riscv32-board/board.toml");
    const WITH_FLASH: &str =
        include_str!("../../../examples/released/boards/qemu-riscv64/board.toml");

    fn with_rom(board: &str, start: u64) -> Result<BoardFile, String> {
        let text = format!("{board}\n[rom]\nstart = {start}\nbytes = 0x10_0000");
        BoardFile::parse(&text).map_err(|error| error.to_string())
    }

    #[test]
    fn an_image_for_ram_does_not_run_from_rom_nor_the_reverse() {
        let boards = [BoardFile::parse(ONE_CORE).unwrap(), with_rom(ONE_CORE, 1 << 29).unwrap()];
        let headers = boards.each_ref().map(|board| ImageHeader::new(&board.target(), "1", &[0]));
        assert_eq!(headers.map(|header| header.load_address), [0x8010_0000, 1 << 29]);
        assert_eq!(headers[1].check(&boards[1].target()), Ok(()));
        assert_eq!(headers[0].check(&boards[1].target()), Err(FlashError::OtherMap));
        assert_eq!(headers[1].check(&boards[0].target()), Err(FlashError::OtherMap));
    }

    #[test]
    fn what_a_small_core_cannot_do_is_refused() {
        let two_cores = ONE_CORE.replace("cores = 1", "cores = 2");
        assert!(with_rom(&two_cores, 0).is_ok());
        for (board, start, cause) in [
            (ONE_CORE, 0x8017_f000, "apart from `firmware`"),
            (ONE_CORE, 0x100, "a multiple of 4096"),
            (WITH_FLASH, 0, "takes no A/B update"),
            (&ONE_CORE.replace("riscv32imac", "aarch64"), 0, "only from RAM"),
            (&two_cores.replace("riscv32imac", "riscv32imc"), 0, "need atomic instructions"),
        ] {
            let error = with_rom(board, start).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
