//! Where a table comes from: the command line, the commit and the machine. It names no path.

use std::path::Path;
use std::process::Command;
use std::{env, fmt, fs, thread};

use crate::workspace;

/// Flags of `/proc/cpuinfo`, and the widest kernels that each allows.
const INSTRUCTION_SETS: [(&str, &str); 6] = [
    ("avx512_bf16", "AVX-512 with BF16"),
    ("avx512_vnni", "AVX-512 with VNNI"),
    ("avx512f", "AVX-512"),
    ("avx2", "AVX2"),
    ("bf16", "NEON with BF16"),
    ("asimd", "NEON"),
];

pub struct Origin {
    arguments: Vec<String>,
    commit: String,
    machine: String,
}

impl Origin {
    pub fn detect() -> Self {
        let arguments = env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned());
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        Self { arguments: arguments.collect(), commit: commit(), machine: machine(&cpuinfo, cpus) }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let isa = env::var("FOREBAY_ISA").map(|isa| format!("FOREBAY_ISA={isa} "));
        // A folder that a flag names may not exist until the benchmark has run.
        let words: Vec<_> = self.arguments.iter().map(|it| without_paths(it)).collect();
        writeln!(f, "`{}cargo xtask {}`", isa.unwrap_or_default(), shell_words::join(words))?;
        write!(f, "on {}, at {}.", self.machine, self.commit)
    }
}

/// A hub name has a slash too, but is no file.
fn without_paths(argument: &str) -> String {
    let is_path = |it: &str| it.starts_with('/') || it.contains('/') && Path::new(it).exists();
    if let Some((flag, value)) = argument.split_once('=').filter(|_| argument.starts_with("--")) {
        return format!("{flag}={}", without_paths(value));
    }
    if is_path(argument) || argument.split(',').any(is_path) {
        return "PATH".into();
    }
    argument.into()
}

fn commit() -> String {
    let git = |arguments: &[&str]| {
        let output = Command::new("git").args(arguments).current_dir(workspace::root()).output();
        let output = output.ok().filter(|it| it.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let Some(commit) = git(&["rev-parse", "--short", "HEAD"]) else {
        return format!("version {}", env!("CARGO_PKG_VERSION"));
    };
    let changed = git(&["diff", "--name-only", "HEAD", "--", ":!docs", ":!README.md"]);
    let is_clean = changed.is_some_and(|files| files.is_empty());
    format!("commit {commit}{}", if is_clean { "" } else { " with changes" })
}

fn machine(cpuinfo: &str, cpus: usize) -> String {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    let flags = field("flags").or(field("Features")).unwrap_or_default();
    let has = |flag: &str| flags.split(' ').any(|it| it == flag);
    let model = field("model name").unwrap_or(env::consts::ARCH);
    // A hypervisor may give all generations of a CPU one name.
    let family = field("cpu family").zip(field("model"));
    let family = family.map(|(family, model)| format!("family {family}, model {model}"));
    let widest = INSTRUCTION_SETS.iter().find(|(flag, _)| has(flag)).map(|(_, name)| *name);
    let details: Vec<_> = family.as_deref().into_iter().chain(widest).collect();
    let details = if details.is_empty() { "".into() } else { format!(" ({})", details.join(", ")) };
    let kind = if has("hypervisor") { "virtual CPU" } else { "CPU" };
    let plural = if cpus == 1 { "" } else { "s" };
    format!("{cpus} {kind}{plural} of {model}{details}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_keeps_hub_names_and_loses_paths() {
        for (given, shown) in [
            ("owner/name,owner/other", "owner/name,owner/other"),
            ("--rounds=2", "--rounds=2"),
            ("src", "src"),
            ("/no/such/folder", "PATH"),
            ("src/bench", "PATH"),
            ("--work=../xtask", "--work=PATH"),
            ("owner/name,/models/other", "PATH"),
        ] {
            assert_eq!(without_paths(given), shown);
        }
    }

    #[test]
    fn the_machine_is_named_with_its_widest_vectors() {
        let x86 = "cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n\
                   flags\t\t: fpu avx2 hypervisor avx512fp16\n";
        assert_eq!(machine(x86, 2), "2 virtual CPUs of AMD EPYC (family 25, model 1, AVX2)");
        let arch = env::consts::ARCH;
        let arm = "Features\t: fp asimd bf16\n";
        assert_eq!(machine(arm, 1), format!("1 CPU of {arch} (NEON with BF16)"));
        assert_eq!(machine("", 8), format!("8 CPUs of {arch}"));
    }
}
