//! The library and the selftest on the boards of this package.

use std::fs;
use std::path::Path;

use forebay::ExecutionResidency::LayerwiseHost;
use forebay::MoeExpertStrategy::{Auto, TensorCore};
use forebay::training::{SegmentedGemm, Stack, bf16};
use forebay::{ErrorKind, Model, Options};
use forebay_firmware::ALL_BOARDS;
use forebay_shared::description::BoardFile;
use forebay_shared::device::WeightTypes;
use forebay_shared::program::{OpKind, OpKinds};
use forebay_shared::weight::WeightType;

use crate::fixture::{MIB, forebay, json, options, scratch};
use crate::{families, own_graph, training};

const ARM: &str = "qemu-aarch64";

/// Boots what xtask has built: a whole flash or, on a board without one, the image.
fn as_built(board: &str, description: &str) -> Options {
    let description = BoardFile::parse(description).unwrap();
    let file = if description.flash.is_some() { "flash.img" } else { "firmware.img" };
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("boards");
    let options = options().memory(512 * MIB).cores(description.cores.min(2));
    options.board(board).flash(built.join(&description.name).join(file))
}

fn on(board: &str) -> Options {
    as_built(board, ALL_BOARDS.iter().find(|it| it.0 == board).unwrap().1)
}

fn on_example(board: &str) -> Options {
    let file = format!("{}/../examples/{board}/board.toml", env!("CARGO_MANIFEST_DIR"));
    as_built(&file, &fs::read_to_string(&file).unwrap())
}

#[test]
#[ignore = "needs the firmware, which `cargo xtask test` builds"]
fn every_family_matches_transformers_on_every_board() {
    for (board, _) in ALL_BOARDS {
        let options = on(board).engine("cpu");
        families::assert_all_match(&options, |fixture| {
            let model = fixture.safetensors()?;
            let optional = optional_needs(model.path());
            if optional.is_empty() {
                return Some(model);
            }
            let loaded = Model::open(model.path()).unwrap().load(&options);
            let error = loaded.expect_err(&fixture.name).to_string();
            let is_named = optional.iter().all(|name| error.contains(&format!("{name} (")));
            assert!(is_named && error.contains("[image]"), "{}: {error}", fixture.name);
            println!("{}: refused, since {board} lacks {optional:?}", fixture.name);
            None
        });
    }
}

/// What a model needs that the boards of this package leave out, since they list nothing.
fn optional_needs(model: &Path) -> Vec<&'static str> {
    let output = forebay("plan", model, "--image --memory 512MiB").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let table = String::from_utf8(output.stdout).unwrap();
    let types = WeightTypes::OPTIONAL.iter().map(WeightType::name);
    let names = types.chain(OpKinds::OPTIONAL.iter().map(OpKind::name));
    names.filter(|name| table.contains(&format!("{name:?}"))).collect()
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
