//! Several machines, as two MPI ranks of an `mpirun` on this one.

use crate::fixture::{Fixture, assert_refused, forebay};

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_says_so_under_mpirun() {
    let mut command = forebay("run", Fixture::named("llama").gguf().unwrap(), "--tokens 1");
    let output = command.env("OMPI_COMM_WORLD_SIZE", "2").output().unwrap();
    assert_refused(&output, 1, &["--features mpi"]);
}

#[test]
fn only_run_works_under_mpirun() {
    for verb in ["serve", "chat", "bench"] {
        let mut command = forebay(verb, Fixture::named("llama").gguf().unwrap(), "");
        assert_refused(&command.env("PMI_SIZE", "2").output().unwrap(), 2, &["mpirun"]);
    }
}

#[cfg(all(feature = "mpi", target_os = "linux"))]
mod launched {
    use std::fs;
    use std::io::Read;
    use std::process::{Command, Stdio};

    use nix::sys::signal::{Signal, kill};

    use super::*;
    use crate::fixture::{json, scratch};
    use crate::rewrite::configure;
    use crate::survival::{children_of, ends_soon};

    /// One rank for each command.
    fn mpirun(ranks: &[&Command]) -> Command {
        let mut mpirun = Command::new("mpirun");
        mpirun.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        mpirun.args(["--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,vader"]);
        for (index, rank) in ranks.iter().enumerate() {
            mpirun.args((index > 0).then_some(":")).args(["-n", "1"]);
            mpirun.arg(rank.get_program()).args(rank.get_args());
        }
        mpirun
    }

    #[test]
    fn two_ranks_give_the_bits_of_one_chip() {
        let fixture = Fixture::named("qwen2-moe");
        let folder = scratch();
        let file = folder.path().join("logits");
        let run = |more: &str| {
            let tokens = fixture.token_list();
            let flags = format!("--tokens {tokens} -n 4 --ignore-eos --memory 128MiB {more}");
            let mut command = forebay("run", fixture.gguf().unwrap(), &flags);
            command.arg("--logits").arg(&file);
            command
        };
        json(&mut run(""));
        let alone = fs::read(&file).unwrap();
        for (more, chips) in [("", 2), ("--chips 2 --sram 64KiB --hbm 128KiB --host-cache 0", 4)] {
            fs::remove_file(&file).unwrap();
            let leader = run(&format!("{more} --json"));
            let follower = run(more);
            assert_eq!(json(&mut mpirun(&[&leader, &follower]))["chips"], chips);
            assert!(fs::read(&file).unwrap() == alone, "{more}");
        }
    }

    #[test]
    fn a_rank_with_another_checkpoint_is_refused() {
        let run = |name| forebay("run", Fixture::named(name).gguf().unwrap(), "--tokens 1 -n 1");
        let output = mpirun(&[&run("llama"), &run("qwen2")]).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains("another checkpoint"), "{message}");
    }

    #[test]
    fn a_rank_or_its_chip_that_is_killed_or_stopped_is_named() {
        let model = Fixture::named("llama").safetensors().unwrap();
        configure(model.path(), "max_position_embeddings", 30_000.into());
        let rank = forebay("run", model.path(), "--tokens 5 --ignore-eos --context 30000");
        for (is_chip, signal, words) in [
            (false, Signal::SIGSTOP, "rank 1 failed: it has stopped answering"),
            (false, Signal::SIGKILL, "rank 1"),
            (true, Signal::SIGKILL, "(chip 1) died"),
        ] {
            let mut command = mpirun(&[&rank, &rank]);
            let mut launcher =
                command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            launcher.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            let ranks = children_of(launcher.id());
            let boards = ranks.iter().flat_map(|rank| children_of(rank.as_raw() as u32));
            let all: Vec<_> = ranks.iter().copied().chain(boards).collect();
            kill(all[if is_chip { 3 } else { 1 }], signal).unwrap();
            let output = launcher.wait_with_output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success() && message.contains(words), "{message}");
            assert!(all.into_iter().all(ends_soon), "a process is left");
        }
    }
}
