//! An image whose description lists only what a Llama in Q8_0 needs.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use forebay_shared::description::ImageContents;
use forebay_shared::device::WeightTypes;
use forebay_shared::program::{OpKind, OpKinds};
use forebay_shared::weight::WeightType;

use super::rig::Rig;
use super::selftest::{passed, report};
use super::tiny::Tiny;
use crate::{build, process};

/// Source files that only other operations and weight types reach.
const UNLISTED_FILES: [&str; 10] = [
    "check/experts.rs",
    "check/gradients.rs",
    "ops/attention/tree.rs",
    "ops/experts/",
    "ops/delta_net.rs",
    "ops/mla.rs",
    "kernels/gradient.rs",
    "kernels/kv_q8.rs",
    "kernels/recurrent.rs",
    "quant/codebooks.rs",
];

/// What `firmware/tests/executor/image.rs` expects of a build that is not the full one.
pub fn nearly_full() -> ImageContents {
    let types: WeightTypes = WeightTypes::ALL.iter().filter(|&ty| ty != WeightType::Q5_0).collect();
    ImageContents::new(types, OpKinds::ALL.without(OpKinds::of(&[OpKind::Activate])))
}

pub fn holds_only_what_is_listed(rig: &Rig) -> Result<()> {
    let lines = fs::read_to_string(rig.board.output(build::LINES))?;
    ensure!(lines.contains("ops/attention.rs"), "the line table does not name source files");
    for file in UNLISTED_FILES {
        ensure!(!lines.contains(file), "the image has code from {file}");
    }

    let llama = Tiny::open("llama-q8_0")?.folder.join("model.gguf");
    let table =
        process::run(rig.command("plan").arg(llama).arg("--image"))?.check()?.stdout.clone();
    let description = fs::read_to_string(&rig.board.file)?;
    ensure!(description.contains(&table), "`plan --image` printed other lists:\n{table}");

    let report = report(&mut rig.command("selftest"))?;
    let checks = report["checks"].as_array().context("no checks came")?;
    for (name, lacked) in [
        ("weights Q4_K", "Q4_K"),
        ("latent attention", "LatentAttention"),
        ("experts", "Route"),
        ("q8_0 kv cache", "KvQ8_0"),
    ] {
        let check = checks.iter().find(|check| check["name"] == name).context(name)?;
        let is_named = check["detail"].as_str().is_some_and(|detail| detail.contains(lacked));
        ensure!(check["result"] == "skipped" && is_named, "the selftest gave {check}");
    }
    for name in ["weights Q8_0", "attention", "paging"] {
        ensure!(passed(&report).any(|check| check["name"] == name), "`{name}` did not run");
    }
    Ok(())
}

/// `run` goes by what the image states, and `plan` by the description.
pub fn refuses_another_model_by_name(rig: &Rig) -> Result<()> {
    let refusal = |command: &mut Command, words: &[&str]| {
        let finished = process::run(command)?;
        let said = finished.stderr;
        let is_named = words.iter().chain(&["[image]"]).all(|word| said.contains(word));
        ensure!(
            finished.status.code() == Some(1) && is_named,
            "it ended with {}: {said}",
            finished.status
        );
        Ok(())
    };
    let mixtral = Tiny::open("mixtral")?.folder;
    let route = ["Route (in layer.0)", "F16 (for model.embed_tokens.weight)"];
    refusal(rig.command("run").arg(&mixtral).arg("--tokens=1,2"), &route)?;
    refusal(rig.command("plan").arg(&mixtral), &route)?;
    let fp8 = Tiny::open("deepseek-v3-fp8")?.folder;
    refusal(
        rig.command("run").arg(fp8).arg("--tokens=1,2"),
        &["FP8 (for model.layers.0.self_attn.q_a_proj.weight)"],
    )
}
