//! `forebay list`, `pull`, `verify` and `rm`: the models in the hub cache.

use std::process::ExitCode;

use forebay_checkpoint::hub::{
    CheckedFile, FileState, HubCache, LostFile, PullStage, Pulled, Removed,
};
use forebay_shared::size::Size;
use serde_json::json;

use super::console::{note, note_error, print, print_json, tell};
use super::progress::Progress;
use crate::Error;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  forebay list")]
pub(super) struct ListArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A Hugging Face name (owner/name, owner/name:Q4_K_M, owner/name@revision), its address, or a cached model's bare name
    model: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn list(args: &ListArgs) -> Result<(), Error> {
    let cache = HubCache::from_environment()?;
    let repositories = cache.list()?;
    let bytes = repositories.iter().map(|repository| repository.bytes).sum();
    let mut rows = Vec::new();
    for repository in &repositories {
        rows.extend(repository.models.iter().map(|it| (&it.name, it.bytes, Some(&it.path))));
        if repository.models.is_empty() {
            rows.push((&repository.name, repository.bytes, None));
        }
    }
    if args.json {
        let models = rows.iter().map(|(name, bytes, path)| {
            let path = path.map(|path| path.to_string_lossy());
            json!({"name": name, "bytes": bytes, "complete": path.is_some(), "path": path})
        });
        let models: Vec<_> = models.collect();
        let folder = cache.folder().to_string_lossy();
        return print_json(&json!({"cache": folder, "bytes": bytes, "models": models}));
    }
    let width = rows.iter().map(|(name, ..)| name.len()).max().unwrap_or(0);
    for (name, bytes, path) in rows {
        let name = name.escape_debug().to_string();
        let remark = if path.is_some() { "" } else { "  no whole model" };
        print(format_args!("{name:width$}  {:>10}{remark}\n", Size(bytes)))?;
    }
    note(format_args!("{} in {}", Size(bytes), cache.folder().display()));
    Ok(())
}

pub(super) fn pull(args: &Args) -> Result<(), Error> {
    let mut progress = Progress::new();
    let pulled = HubCache::from_environment()?.pull(&args.model, &mut |stage, file| match stage {
        PullStage::Checking => progress.check(file),
        PullStage::Downloading => progress.download(file),
    });
    drop(progress);
    let Pulled { path, downloaded, repaired, lost, .. } = pulled?;
    for LostFile { file, model, .. } in &lost {
        tell(format_args!(
            "{} of an older revision is damaged or missing, and the hub no longer has it\n  \
             `forebay rm {}` removes what is left",
            file.escape_debug(),
            model.escape_debug()
        ));
    }
    let path = path.as_ref().map(|path| path.to_string_lossy());
    if args.json {
        let lost = lost.iter().map(|it| json!({"file": it.file, "revision": it.revision}));
        let lost: Vec<_> = lost.collect();
        return print_json(
            &json!({"model": args.model, "path": path, "downloaded": downloaded, "repaired": repaired, "lost": lost}),
        );
    }
    for (verb, files) in [("downloaded", downloaded), ("repaired", repaired)] {
        files.iter().try_for_each(|file| print(format_args!("{verb} {file}\n")))?;
    }
    path.map_or(Ok(()), |path| print(format_args!("{} is in {path}\n", args.model)))
}

pub(super) fn verify(args: &Args) -> Result<ExitCode, Error> {
    let mut progress = Progress::new();
    let files = HubCache::from_environment()?.verify(&args.model, &mut |it| progress.check(it));
    drop(progress);
    let files = files?;
    let advice = format!("`forebay pull {}`", args.model);
    let names = |is_wanted: fn(&&CheckedFile) -> bool| {
        let names = files.iter().filter(is_wanted).map(|it| it.file.escape_debug().to_string());
        names.collect::<Vec<_>>().join(", ")
    };
    let bad = names(|it| it.is_bad());
    let failure = if !bad.is_empty() {
        Some(format!("{} has damaged or missing files: {bad}\n{advice} repairs them", args.model))
    } else if files.iter().all(|it| it.state == FileState::Unchecked) {
        Some(format!(
            "the cache has no hash for any file of {}\n{advice} gets them anew",
            args.model
        ))
    } else {
        None
    };

    let printed = if args.json {
        let files = files.iter().map(|it| {
            json!({"file": it.file, "revision": it.revision, "path": it.path.to_string_lossy(), "hash": it.hash, "state": word(it.state)})
        });
        let files: Vec<_> = files.collect();
        print_json(&json!({"model": args.model, "ok": failure.is_none(), "files": files}))
    } else {
        files.iter().try_for_each(|CheckedFile { file, revision, state, .. }| {
            print(format_args!("{:9}  {revision:.8}  {}\n", word(*state), file.escape_debug()))
        })
    };
    // A reader that has left early must not turn damage into success.
    let Some(failure) = failure else { return printed.map(|()| ExitCode::SUCCESS) };
    note_error(failure);
    Ok(ExitCode::FAILURE)
}

pub(super) fn remove(args: &Args) -> Result<(), Error> {
    let Removed { name, freed_bytes, .. } = HubCache::from_environment()?.remove(&args.model)?;
    if args.json {
        return print_json(&json!({"model": name, "freed_bytes": freed_bytes}));
    }
    print(format_args!("removed {name}, which frees {}\n", Size(freed_bytes)))
}

fn word(state: FileState) -> &'static str {
    match state {
        FileState::Sound => "ok",
        FileState::Damaged => "damaged",
        FileState::Missing => "missing",
        FileState::Unchecked => "unchecked",
    }
}
