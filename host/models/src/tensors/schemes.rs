//! Checks that a `quantization_config` names only schemes whose tensors [`scaled`](super::scaled)
//! reads. What it says of activations and the KV cache does not matter: those are not quantized
//! by its scales.

use crate::config::{CHANGES_RESULT, Config, Key};
use crate::error::ModelError;

const ADVICE: &str = "the supported kinds are mxfp4; NVFP4; symmetric INT4 in groups of 32; and \
                      FP8 as e4m3, with a scale for each tensor, row or 128 by 128 weights; \
                      use such a checkpoint, an unquantized one, or a GGUF file";

/// Refuses any other quantization, by the setting that makes it so.
pub(crate) fn check_quantization(config: &Config) -> Result<(), ModelError> {
    const METHOD: Key = Key::json("quant_method");
    // MLX's name for it.
    config.refuse_if_on(Key::json("quantization"), ADVICE)?;
    let Some(stated) = config.section(Key::json("quantization_config"))? else { return Ok(()) };
    match stated.text(METHOD)? {
        Some("mxfp4") => Ok(()),
        Some("fp8") => fp8(&stated),
        Some("compressed-tensors") => compressed_tensors(&stated),
        Some("modelopt") => {
            // Each tensor of a mixture is known by its type and its scales.
            let known = ["NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION"];
            one_of(&stated, "quant_algo", &known).map(drop)
        }
        _ => Err(stated.unsupported(METHOD, ADVICE)),
    }
}

fn fp8(stated: &Config) -> Result<(), ModelError> {
    if_stated(stated, "fmt", &["e4m3", "float8_e4m3fn"])?;
    if stated.get(Key::json("weight_block_size")).is_none() {
        return if_stated(stated, "activation_scheme", &["dynamic", "static"]);
    }
    require(stated, "weight_block_size", [128, 128])?;
    if_stated(stated, "activation_scheme", &["dynamic"])
}

fn compressed_tensors(stated: &Config) -> Result<(), ModelError> {
    const FORMATS: [&str; 5] = [
        "pack-quantized",
        "nvfp4-pack-quantized",
        "float-quantized",
        "naive-quantized",
        "mixed-precision",
    ];
    const TRANSFORMS: Key = Key::json("transform_config");
    one_of(stated, "format", &FORMATS)?;
    // Rotations, of which some apply to the activations at run time.
    if stated.section(TRANSFORMS)?.is_some() {
        return Err(stated.unsupported(TRANSFORMS, CHANGES_RESULT));
    }
    if let Some(sparsity) = stated.section(Key::json("sparsity_config"))? {
        if_stated(&sparsity, "format", &["dense"])?;
    }
    for group in stated.sections(Key::json("config_groups"))? {
        if_stated(&group, "format", &FORMATS)?;
        group.section(Key::json("weights"))?.as_ref().map_or(Ok(()), group_weights)?;
    }
    Ok(())
}

fn group_weights(weights: &Config) -> Result<(), ModelError> {
    const ORDER: Key = Key::json("actorder");
    weights.refuse_if_off(Key::json("symmetric"), ADVICE)?;
    // These orders leave the columns of each group where they are.
    if !weights.get(ORDER).is_some_and(|order| order == "weight" || order == "static") {
        weights.refuse_if_on(ORDER, ADVICE)?;
    }
    if one_of(weights, "type", &["int", "float"])? == "int" {
        require(weights, "num_bits", 4)?;
        one_of(weights, "strategy", &["group"])?;
        return require(weights, "group_size", 32);
    }
    if weights.whole(Key::json("num_bits"))? == Some(4) {
        one_of(weights, "strategy", &["tensor_group"])?;
        return require(weights, "group_size", 16);
    }
    require(weights, "num_bits", 8)?;
    match one_of(weights, "strategy", &["tensor", "channel", "block"])? {
        "block" => require(weights, "block_structure", [128, 128]),
        _ => Ok(()),
    }
}

fn one_of<'a>(
    config: &'a Config,
    key: &'static str,
    known: &[&str],
) -> Result<&'a str, ModelError> {
    let found = config.text(Key::json(key))?.filter(|found| known.contains(found));
    found.ok_or_else(|| config.unsupported(Key::json(key), ADVICE))
}

fn if_stated(config: &Config, key: &'static str, known: &[&str]) -> Result<(), ModelError> {
    config.get(Key::json(key)).map_or(Ok(()), |_| one_of(config, key, known).map(drop))
}

fn require(
    config: &Config,
    key: &'static str,
    value: impl Into<serde_json::Value>,
) -> Result<(), ModelError> {
    let holds = config.get(Key::json(key)) == Some(&value.into());
    holds.then_some(()).ok_or_else(|| config.unsupported(Key::json(key), ADVICE))
}
