//! The library and the selftest on the boards of this package.

use std::fs;
use std::path::{Path, PathBuf};

use forebay::ExecutionResidency::LayerwiseHost;
use forebay::MoeExpertStrategy::{Auto, TensorCore};
use forebay::training::{SegmentedGemm, Stack, bf16};
use forebay::{ErrorKind, Options};
use forebay_firmware::ALL_BOARDS;

use crate::fixture::{Fixture, MIB, forebay, json, options, scratch};
use crate::{families, own_graph, training};

const ARM: &str = "qemu-aarch64";

fn flash(board: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("boards").join(board).join("flash.img")
}

fn on(board: &str) -> Options {
    options().memory(512 * MIB).board(board).flash(flash(board))
}

/// These have no flash, and boot their image.
fn on_example(board: &str) -> Options {
    let description = format!("{}/../examples/{board}/board.toml", env!("CARGO_MANIFEST_DIR"));
    on(&description).cores(1).flash(flash(board).with_file_name("firmware.img"))
}

#[test]
#[ignore = "needs the firmware, which `cargo xtask test` builds"]
fn every_family_matches_transformers_on_every_board() {
    for (board, _) in ALL_BOARDS {
        families::assert_all_match(&on(board).engine("cpu"), Fixture::safetensors);
    }
}

#[test]
#[ignore = "needs the firmware, which `cargo xtask test` builds"]
fn a_graph_of_ones_own_runs_on_every_board() {
    for (board, _) in ALL_BOARDS {
        assert_eq!(own_graph::assert_matches_on(&on(board).engine("cpu")), 0.0);
    }
    let streamed = on(ARM).chips(2).staged(true).residency(LayerwiseHost);
    assert!(own_graph::assert_matches_on(&streamed.engine("sme")) > 0.8);
    own_graph::assert_matches_on(&on_example("riscv32-board"));
    own_graph::assert_needs_only_what_it_uses(&on_example("riscv32-small"));
}

#[test]
#[ignore = "needs the firmware, which `cargo xtask test` builds"]
fn a_graph_of_ones_own_runs_on_the_matrix_unit_of_the_soc() {
    assert!(own_graph::assert_matches_on(&on_example("fpga-soc")) > 0.8);
}

#[test]
#[ignore = "needs the firmware, which `cargo xtask test` builds"]
fn gradients_on_arm_match_autograd_for_all_nine_pairs_of_strategies() {
    for engine in ["cpu", "sme"] {
        training::assert_gradients_match(&on(ARM).engine(engine), true);
    }
}

#[test]
#[ignore = "needs the firmware, which `cargo xtask test` builds"]
fn tensor_core_is_refused_on_an_arm_cpu_without_bf16() {
    let folder = scratch();
    let (_, description) = ALL_BOARDS.iter().find(|it| it.0 == ARM).unwrap();
    let file = folder.path().join("board.toml");
    fs::write(&file, description.replace("\"max,", "\"neoverse-n1,")).unwrap();
    let older = on(ARM).board(file.to_str().unwrap());
    let gemm = |options: Options, strategy| {
        let weights = Stack::new([1, 1, 1], &[bf16::PI]);
        SegmentedGemm::new(&options.expert_strategy(strategy), weights, 1)?
            .forward(&[bf16::ONE], &[0, 1])
    };
    let error = gemm(older.clone(), TensorCore).unwrap_err();
    assert!(error.kind() == ErrorKind::Usage && error.to_string().contains("neon-dot"), "{error}");
    assert_eq!(gemm(older, Auto).unwrap(), [bf16::PI]);
    assert_eq!(gemm(on(ARM), TensorCore).unwrap(), [bf16::PI]);
}

#[test]
fn the_native_board_passes_its_selftest() {
    let report = json(&mut forebay("selftest", "--cores=2", ""));
    let results = report["checks"].as_array().unwrap().iter().map(|check| &check["result"]);
    assert!(results.filter(|result| *result == "ok").count() > 30, "{report}");
}
