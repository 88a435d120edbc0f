//! Finds llama.cpp and Python, and makes the GGUF files that the comparisons share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::forebay::Model;
use super::process::{self, Finished};
use crate::workspace;

const SEE_DOCS: &str = "docs/benchmarks.md says how to set it up";

#[derive(Debug, clap::Args)]
pub struct Peers {
    /// A llama.cpp source tree, built in its `build` folder
    #[arg(long, env = "LLAMA_CPP", value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// A Python that has torch, transformers, accelerate and gguf
    #[arg(long, env = "PEER_PYTHON", value_name = "PATH", default_value = "python3")]
    python: PathBuf,
    /// Where converted models are kept [default: bench/models under the target folder]
    #[arg(long, value_name = "DIR")]
    work: Option<PathBuf>,
}

impl Peers {
    pub fn has_llama_cpp(&self) -> bool {
        self.llama_cpp.is_some()
    }

    /// A build without the Vulkan backend would run on the cores, and say nothing.
    pub fn require_vulkan_build(&self) -> Result<()> {
        let library = self.in_llama_cpp("build/bin/libggml-vulkan.so");
        library.map(drop).context("build llama.cpp with -DGGML_VULKAN=ON")
    }

    /// One of llama.cpp's programs.
    pub fn llama(&self, program: &str) -> Result<Command> {
        Ok(Command::new(self.in_llama_cpp(&format!("build/bin/{program}"))?))
    }

    /// The folder of llama.cpp's shared libraries.
    pub fn llama_libraries(&self) -> Result<PathBuf> {
        Ok(self.in_llama_cpp("build/bin/libggml-cpu.so")?.with_file_name(""))
    }

    /// `llama-bench` for one repetition, with `flags` split at spaces.
    pub fn llama_bench(&self, gguf: &Path, flags: &str) -> Result<Command> {
        let mut command = self.llama("llama-bench")?;
        command.arg("-m").arg(gguf).args(["-r", "1", "-o", "json"]).args(flags.split(' '));
        Ok(command)
    }

    /// One of the repository's Python scripts.
    pub fn script(&self, name: &str) -> Command {
        let mut command = Command::new(&self.python);
        command.arg(workspace::root().join("scripts").join(name));
        command
    }

    /// Fails at once, and not minutes into a run, if Python lacks one of `modules`.
    pub fn require_python(&self, modules: &[&str]) -> Result<()> {
        const FIND: &str =
            "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))";
        let status = Command::new(&self.python).args(["-c", FIND]).args(modules).status();
        ensure!(
            status.is_ok_and(|status| status.success()),
            "{} is not a Python with {}; give one with --python or PEER_PYTHON\n  {SEE_DOCS}",
            self.python.display(),
            modules.join(", ")
        );
        Ok(())
    }

    pub fn work_folder(&self) -> Result<PathBuf> {
        let folder = self.work.clone().unwrap_or_else(|| workspace::target().join("bench/models"));
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(folder)
    }

    /// `model` in the type `kind`, as llama.cpp's own tools make it.
    pub fn gguf(&self, model: &Model, kind: &str) -> Result<PathBuf> {
        self.make_once(&format!("{}-{kind}.gguf", model.name), |draft| {
            if kind != "BF16" {
                return self.quantize(&self.gguf(model, "BF16")?, draft, kind);
            }
            self.require_python(&["torch", "transformers"])?;
            let mut convert = Command::new(&self.python);
            convert.arg(self.in_llama_cpp("convert_hf_to_gguf.py")?).arg(&model.folder);
            complete(convert.args(["--outtype", "bf16", "--outfile"]).arg(draft))
        })
    }

    /// Random weights of a hidden size at which Q4_K_M really is made of K types.
    pub fn wide_stand_in(&self) -> Result<PathBuf> {
        self.make_once("stand-in-2048-Q4_K_M.gguf", |draft| {
            self.require_python(&["gguf"])?;
            let unquantized = tempfile::NamedTempFile::new_in(self.work_folder()?)?;
            complete(self.script("make_stand_in.py").arg(unquantized.path()))?;
            self.quantize(unquantized.path(), draft, "Q4_K_M")
        })
    }

    fn quantize(&self, from: &Path, to: &Path, kind: &str) -> Result<()> {
        complete(self.llama("llama-quantize")?.arg(from).arg(to).arg(kind))
    }

    fn make_once(&self, name: &str, make: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
        let path = self.work_folder()?.join(name);
        if !path.exists() {
            eprintln!("making {}", path.display());
            let draft = path.with_extension("draft");
            make(&draft)?;
            fs::rename(draft, &path)?;
        }
        Ok(path)
    }

    fn in_llama_cpp(&self, file: &str) -> Result<PathBuf> {
        let missing =
            || format!("give llama.cpp's folder with --llama-cpp or LLAMA_CPP\n  {SEE_DOCS}");
        let path = self.llama_cpp.as_ref().with_context(missing)?.join(file);
        ensure!(path.is_file(), "there is no {}\n  {SEE_DOCS}", path.display());
        // A peer may be started in another folder.
        Ok(std::path::absolute(path)?)
    }
}

fn complete(command: &mut Command) -> Result<()> {
    process::run(command)?.check().map(|_| ())
}

/// The tokens a second of the prompt and of the decoding, as llama.cpp logs them when it ends.
pub fn logged_speeds(finished: &Finished) -> Result<[f64; 2]> {
    let lines = finished.check()?.stderr.lines().filter(|line| line.contains(" eval time"));
    let speed =
        |line: &str| line.split(" tokens per second").next()?.rsplit(' ').next()?.parse().ok();
    let speeds: Vec<f64> = lines.filter_map(speed).collect();
    speeds.try_into().ok().context("the peer logged no times for its prompt and its decoding")
}

/// The tokens a second that a `llama-bench` of one test printed.
pub fn llama_speed(finished: &Finished) -> Result<f64> {
    #[derive(Deserialize)]
    struct Test {
        avg_ts: f64,
    }
    let [test]: [Test; 1] = finished.json()?;
    Ok(test.avg_ts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_llama_cpp_is_found_from_any_folder() {
        let peers = Peers { llama_cpp: Some("src".into()), python: "python3".into(), work: None };
        let found = peers.in_llama_cpp("main.rs").unwrap();
        assert!(found.is_absolute() && found.ends_with("xtask/src/main.rs"), "{found:?}");
    }
}
