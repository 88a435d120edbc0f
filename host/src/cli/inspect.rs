//! `forebay inspect`: what a checkpoint's headers say, and whether Forebay can run it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use forebay_checkpoint::hub::HeaderOnlyCheckpoint;
use forebay_checkpoint::{Checkpoint, Format};
use forebay_planner::plan_file;
use forebay_shared::size::Size;
use serde_json::json;

use super::console::print;
use super::json_object::JsonObject;
use super::progress::Progress;
use super::{firmware, plan};
use crate::Error;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  forebay inspect HuggingFaceTB/SmolLM2-135M-Instruct")]
pub(super) struct Args {
    /// A plan file, a firmware image, a flash, or a checkpoint: a Hugging Face name, a folder, or a .safetensors or .gguf file
    file: PathBuf,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    if plan_file::is_plan(&args.file) {
        return plan::inspect(&args.file, args.json, args.tensors);
    }
    if let Some(outcome) = firmware::inspect(&args.file, args.json) {
        return outcome;
    }
    let mut progress = Progress::new();
    let header_only = HeaderOnlyCheckpoint::of(&args.file, &mut |it| progress.download(it));
    drop(progress);
    checkpoint(&header_only?, args)
}

fn checkpoint(header_only: &HeaderOnlyCheckpoint, args: &Args) -> Result<(), Error> {
    let checkpoint = &Checkpoint::open(&header_only.path)?;
    let format = if checkpoint.format() == Format::Gguf { "GGUF" } else { "safetensors" };
    let mut parameters = 0u64;
    let mut by_type = BTreeMap::<String, u64>::new();
    for (_, tensor) in checkpoint.tensors() {
        parameters = parameters
            .saturating_add(tensor.shape.iter().fold(1, |count, &size| count.saturating_mul(size)));
        *by_type.entry(tensor.encoding.to_string()).or_default() += tensor.bytes;
    }
    let bytes: u64 = by_type.values().sum();
    let described = forebay_models::describe(checkpoint);
    let listed = checkpoint.tensors().filter(|_| args.tensors);

    if args.json {
        let files = checkpoint.files().iter().map(|file| header_only.shown_path(&file.path));
        let files: Vec<_> = files.map(|path| path.to_string_lossy()).collect();
        let mut report = json!({"kind": "checkpoint", "format": format, "files": files, "has_weights": header_only.download_folder().is_none(), "parameters": parameters, "bytes": bytes, "bytes_by_type": by_type});
        match described {
            Ok(model) => {
                report["model"] = json!({"family": model.family, "layers": model.layers, "vocabulary": model.vocabulary, "max_context": model.max_positions});
            }
            Err(error) => report["cannot_run"] = json!(error.to_string()),
        }
        let mut report = JsonObject::from(report);
        if args.tensors {
            let tensors = listed.map(|(name, tensor)| json!({"name": name, "type": tensor.encoding.to_string(), "shape": tensor.shape, "bytes": tensor.bytes}));
            report.set_list("tensors", tensors);
        }
        return report.print();
    }

    let files = checkpoint.files().len();
    let tensors = checkpoint.tensors().count();
    let types: Vec<_> =
        by_type.iter().map(|(name, bytes)| format!("{name} {}", Size(*bytes))).collect();
    print(format_args!(
        "format      {format}, {tensors} tensors in {files} file{}\n",
        if files == 1 { "" } else { "s" }
    ))?;
    print(format_args!(
        "parameters  {parameters}\nweights     {}: {}\n",
        Size(bytes),
        types.join(", ")
    ))?;
    match described {
        Ok(forebay_models::Description { family, layers, vocabulary, max_positions, .. }) => {
            print(format_args!(
                "model       {family}, {layers} layers, {vocabulary} tokens in its vocabulary, a context of up to {max_positions}\n"
            ))
        }
        Err(error) => print(format_args!("cannot run  {error}\n")),
    }?;
    for (name, tensor) in listed {
        print(format_args!(
            "{:8}{:>10}  {}  {:?}\n",
            tensor.encoding,
            Size(tensor.bytes),
            name.escape_debug(),
            tensor.shape
        ))?;
    }
    Ok(())
}
