//! Streams a small random model through a few frames, and compares its logits with those that
//! `native` gives with every weight resident.

use std::path::Path;
use std::{fs, io};

use forebay_shared::size::{KIB, Size};
use serde_json::{Map, json};

use super::harness::{SRAM_BYTES, Subject, Verdict};
use super::kernels::{Noise, relative_error};
use crate::cli::profile::ProfileReport;
use crate::{Error, ExecutionResidency, Model, Options, Sampling, Session};

const HIDDEN_SIZE: usize = 64;
const VOCABULARY: usize = 96;
const LAYERS: usize = 4;
/// The prompt fills more than a block of the KV cache.
const CONTEXT: u32 = 40;
/// In a simulator each token takes seconds.
const SIMULATED_TOKENS: u32 = 4;
const HBM_BYTES: u64 = 256 * KIB;
/// Of the largest logit. Keys and values are rounded to F16 on both sides.
const TOLERANCE: f32 = 2e-3;

/// With no `experts`, the model is dense.
pub(super) fn check(subject: &mut Subject, experts: usize) -> Result<Verdict, Error> {
    let folder = tempfile::tempdir().map_err(Error::file("write to", std::env::temp_dir()))?;
    write_model(folder.path(), experts).map_err(Error::file("write to", folder.path()))?;
    let model = Model::open(folder.path())?;
    let is_simulated = subject.board.description().is_some_and(|it| it.simulator.is_some());
    let tokens = if is_simulated { SIMULATED_TOKENS } else { CONTEXT - 2 };
    let prompt: Vec<u32> = (2..2 + tokens).collect();
    let expected =
        logits(&mut model.load(&Options::default().cores(1).context(CONTEXT))?, &prompt)?;

    subject.device = None;
    let has_hbm = subject.board.fixed_layout().is_none_or(|layout| layout.banks[1].bytes > 0);
    let (sram, hbm) = if has_hbm { (SRAM_BYTES, HBM_BYTES) } else { (SRAM_BYTES + HBM_BYTES, 0) };
    let options = subject.options.clone().cores(subject.cores.min(2)).context(CONTEXT);
    let options = options.sram(sram).hbm(hbm).host_cache(64 * KIB);
    let mut session = match model.load(&options.residency(ExecutionResidency::DenseDiskStream)) {
        Ok(session) => session,
        Err(error) => return error.not_in_image().map(Verdict::NotInImage).ok_or(error),
    };
    if subject.wants_profile {
        session.engine.start_profile();
    }
    let error = relative_error(&logits(&mut session, &prompt)?, &expected);
    match &mut subject.profile {
        Some(earlier) => earlier.append(ProfileReport::new(&session)),
        none => *none = subject.wants_profile.then(|| ProfileReport::new(&session)),
    }

    let streamed = session.engine.totals().disk.streamed_bytes;
    subject.peak_sram_bytes = session.engine.peak_bytes().sram;
    subject.stack_bytes = subject.stack_bytes.max(session.engine.stack_bytes()?);
    let seen = format!("{} streamed; logits within {error:.0e} of resident ones", Size(streamed));
    Ok(Verdict::of(error <= TOLERANCE && streamed > 0, seen))
}

/// Before the prompt's last token, and after it.
fn logits(session: &mut Session, prompt: &[u32]) -> Result<Vec<f32>, Error> {
    let mut logits = Vec::new();
    for length in [prompt.len() - 1, prompt.len()] {
        let mut generation = session.generate(&prompt[..length], Sampling::default())?;
        generation.next().transpose()?;
        logits.extend(generation.logits());
    }
    Ok(logits)
}

fn write_model(folder: &Path, experts: usize) -> io::Result<()> {
    let family = if experts > 0 { "mixtral" } else { "llama" };
    let config = json!({
        "model_type": family, "num_local_experts": experts, "num_experts_per_tok": 2,
        "vocab_size": VOCABULARY, "hidden_size": HIDDEN_SIZE,
        "intermediate_size": HIDDEN_SIZE, "num_hidden_layers": LAYERS, "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT, "tie_word_embeddings": true,
    });
    fs::write(folder.join("config.json"), config.to_string())?;

    let mut header = Map::new();
    let mut data = Vec::new();
    let mut noise = Noise::default();
    let mut add = |name: &str, shape: &[usize], scale: f32| {
        let start = data.len();
        let values = (0..shape.iter().product()).map(|_: usize| noise.float() * scale);
        data.extend(values.flat_map(f32::to_le_bytes));
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(format!("model.{name}.weight"), entry);
    };
    add("embed_tokens", &[VOCABULARY, HIDDEN_SIZE], 1.0);
    add("norm", &[HIDDEN_SIZE], 1.0);
    for layer in 0..LAYERS {
        for norm in ["input", "post_attention"] {
            add(&format!("layers.{layer}.{norm}_layernorm"), &[HIDDEN_SIZE], 1.0);
        }
        let mut squares = Vec::from(["q", "k", "v", "o"].map(|it| format!("self_attn.{it}_proj")));
        if experts > 0 {
            add(&format!("layers.{layer}.block_sparse_moe.gate"), &[experts, HIDDEN_SIZE], 1.0);
            let name = |at| format!("block_sparse_moe.experts.{}.w{}", at / 3, at % 3 + 1);
            squares.extend((0..3 * experts).map(name));
        } else {
            squares.extend(["gate", "up", "down"].map(|it| format!("mlp.{it}_proj")));
        }
        for name in squares {
            add(&format!("layers.{layer}.{name}"), &[HIDDEN_SIZE, HIDDEN_SIZE], 0.25);
        }
    }
    let header = serde_json::to_vec(&header)?;
    let length = (header.len() as u64).to_le_bytes();
    fs::write(folder.join("model.safetensors"), [&length[..], &header, &data].concat())
}
