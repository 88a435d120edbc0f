//! `forebay plan` for a board that a description file names: its tables, its own memory, its rates.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::fixture::{Fixture, KIB, MIB, assert_refused, forebay, json, scratch};

const EXAMPLE: &str = include_str!("../../examples/board.toml");

/// One core, on which the llama fixture's weights lie in HBM.
const SMALL: [(&str, &str); 2] = [("cores = 16", "cores = 1"), ("0x200_0000", "0x1_8000")];

/// The example, with some of its text replaced.
struct Board {
    file: PathBuf,
    _folder: TempDir,
}

impl Board {
    fn with(changes: &[(&str, &str)]) -> Self {
        let change = |text: String, &(old, new): &(&str, &str)| {
            assert!(text.contains(old), "no {old}");
            text.replace(old, new)
        };
        let folder = scratch();
        let file = folder.path().join("board.toml");
        fs::write(&file, changes.iter().fold(EXAMPLE.to_owned(), change)).unwrap();
        Self { file, _folder: folder }
    }

    /// A small board whose parts take no time, but for those with these `rates`.
    fn with_rates(rates: &str) -> Self {
        let fast = if rates.contains("core_flops") { "" } else { "core_flops_per_cycle = 1e18" };
        let old = &EXAMPLE[EXAMPLE.find("[rates]").unwrap()..];
        Self::with(&[SMALL[0], SMALL[1], (old, &format!("[rates]\n{fast}\n{rates}"))])
    }

    fn with_tables(bytes: u64) -> Self {
        Self::with(&[("table_bytes = 0x40_0000", &format!("table_bytes = {bytes}"))])
    }

    fn command(&self, verb: &str, flags: &str) -> Command {
        let mut command = forebay(verb, Fixture::named("llama").gguf().unwrap(), flags);
        command.arg("--board").arg(&self.file);
        command
    }

    fn plan(&self, flags: &str) -> Value {
        json(&mut self.command("plan", flags))
    }
}

fn number(plan: &Value, pointer: &str) -> f64 {
    plan.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {pointer}"))
}

#[test]
fn tables_that_are_too_small_are_refused_with_a_size_that_works() {
    let tiny = Board::with_tables(KIB);
    let refusals = [tiny.command("plan", ""), tiny.command("run", "--tokens 1")].map(|mut it| {
        let words = ["1 KiB of tables", "for programs", "for the page table", "table_bytes = 0x"];
        assert_refused(&it.output().unwrap(), 3, &words)
    });
    let advice = refusals[0].split("= 0x").nth(1).unwrap().split(' ').next().unwrap();
    let advised = u64::from_str_radix(advice, 16).unwrap();
    let plan = Board::with_tables(advised).plan("");
    assert!(number(&plan, "/board_memory/tables/planned_bytes") <= advised as f64);
    let less = Board::with_tables(advised - 4 * KIB).command("plan", "").output().unwrap();
    assert_refused(&less, 3, &[&format!("table_bytes = {advised:#x}")]);
}

#[test]
fn a_bank_that_is_too_small_is_refused_with_a_size_that_works() {
    let with_sram = |bytes: &str| Board::with(&[SMALL[0], (SMALL[1].0, bytes)]);
    let output = with_sram("0x100").command("plan", "").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    let (_, advice) = message.split_once("set sram_bytes = ").expect(&message);
    with_sram(advice.split(' ').next().unwrap()).plan("");
}

#[test]
fn an_emulated_board_gets_no_more_than_it_can_address() {
    let description = include_str!("../../../firmware/boards/qemu-cortex-m55/board.toml");
    let board = Board::with(&[(EXAMPLE, description), ("0x3ff0_0000", "0x3_0000")]);
    let plan = board.plan("--sram 64KiB");
    let banks = ["/board_memory/sram/planned_bytes", "/board_memory/hbm/planned_bytes"];
    assert!(banks.map(|bank| number(&plan, bank)).iter().sum::<f64>() < 0x3_0000.into());
    let output = board.command("plan", "--sram 64KiB --hbm 1GiB").output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("has 192 KiB of memory"));
}

#[test]
fn the_planner_shortens_the_chunk_to_fit_the_tables() {
    let roomy = Board::with(&[]).plan("");
    let room = number(&roomy, "/board_memory/tables/planned_bytes") as u64 - KIB / 2;
    let tight = Board::with_tables(room).plan("");
    assert!(number(&tight, "/board_memory/tables/planned_bytes") <= room as f64);
    assert!(number(&tight, "/chunk") < number(&roomy, "/chunk"));
    assert_eq!(tight["residency"]["mode"], "fully-resident");
}

#[test]
fn the_report_counts_the_firmware_its_stacks_and_the_tables() {
    let board = Board::with(&[]);
    let plan = board.plan("");
    let memory = &plan["board_memory"];
    assert_eq!(memory["firmware"]["ram_bytes"], 4 * MIB);
    assert_eq!(memory["firmware"]["stack_bytes"], 16 * 64 * KIB);
    let parts = ["sram", "hbm", "tables"].map(|it| number(&memory[it], "/planned_bytes"));
    let control = number(memory, "/total_bytes") - parts.iter().sum::<f64>() - (4 * MIB) as f64;
    assert!((1.0..=(64 * KIB) as f64).contains(&control), "{memory}");

    let folder = scratch();
    let page = folder.path().join("plan.html");
    let table = board.command("plan", "").arg("--html").arg(&page).output().unwrap();
    for text in [String::from_utf8(table.stdout).unwrap(), fs::read_to_string(page).unwrap()] {
        for words in ["16 x 64 KiB of stack", "of 4 MiB:", "cycles: ", "engine takes every GEMM"] {
            assert!(text.contains(words), "no {words} in:\n{text}");
        }
    }
}

#[test]
fn a_staged_board_moves_its_weights_through_sram() {
    let staged = Board::with(&SMALL).plan("");
    let direct = Board::with(&[SMALL[0], SMALL[1], ("staged = true", "")]).plan("");
    let in_hbm = number(&direct, "/bytes_per_token/hbm");
    let more = number(&staged, "/bytes_per_token/sram") - number(&direct, "/bytes_per_token/sram");
    assert!(in_hbm > (100 * KIB) as f64 && more == 2.0 * in_hbm, "{more} for {in_hbm}");
}

#[test]
fn a_cards_banks_are_no_part_of_the_hosts_budget_and_an_emulators_are() {
    let flags = "--context 256 --parallel 256 --residency fully-resident";
    let qemu = "[qemu]\nprogram = \"none\"\narguments = []\nram_start = 0x8000_0000\n[rates]";
    let [card, emulated] = [Board::with(&[]), Board::with(&[("[rates]", qemu)])].map(|board| {
        let [one, many] = ["--context 256 --residency fully-resident", flags].map(|flags| {
            let plan = board.plan(&format!("{flags} --cores 1"));
            let banks =
                number(&plan, "/residency/sram_bytes") + number(&plan, "/residency/hbm_bytes");
            [number(&plan, "/smallest_memory_bytes"), banks]
        });
        assert!(many[1] - one[1] > (16 * MIB) as f64, "{many:?}");
        let memory = format!("{flags} --cores 1 --memory {}", one[0] as u64 + 6 * MIB);
        let plan = board.plan(&memory);
        number(&plan, "/chips/0/bytes/kv_cache_and_recurrent_state/disk")
    });
    assert!(card == 0.0 && emulated > 0.0, "{card} and {emulated} bytes spill");
}

#[test]
fn a_step_takes_as_long_as_its_only_slow_part() {
    let in_sram = "/bytes_per_token/sram";
    let streamed = "--hbm 0 --host-cache 0";
    for (rates, flags, bound_by, cost) in [
        ("hbm_bytes_per_cycle = 1", "", "hbm", "/bytes_per_token/hbm"),
        ("sram_bytes_per_cycle = 1", "", "sram", in_sram),
        ("link_bytes_per_second = 1e9", "--hbm 0", "link", "/bytes_per_token/host"),
        ("disk_bytes_per_second = 1e9", streamed, "disk", "/bytes_per_token/disk"),
        ("engine_multiply_adds_per_cycle = 0.5", "", "engine", "/operations_per_token"),
    ] {
        let plan = Board::with_rates(rates).plan(flags);
        assert_eq!(plan["bound_by"], bound_by);
        let cycles = number(&plan, "/predicted_cycles/total");
        let ratio = cycles / number(&plan, cost);
        assert!((0.97..1.03).contains(&ratio), "{bound_by}: {ratio}");
        let clock = cycles * number(&plan, "/predicted_tokens_per_second");
        assert!((clock / 1e9 - 1.0).abs() < 1e-3, "{clock}");
    }
}

#[test]
fn operations_take_turns_and_the_stages_of_a_gemm_overlap() {
    let cycles = |rates: &[&str], operation: &str| {
        let plan = Board::with_rates(&rates.join("\n")).plan("--sram 32KiB");
        number(&plan["predicted_cycles"], operation)
    };
    let [hbm, engine] = ["hbm_bytes_per_cycle = 1", "engine_multiply_adds_per_cycle = 0.5"];
    let gemms = "/operations/MatMul";
    let alone = [cycles(&[hbm], gemms), cycles(&[engine], gemms)];
    let both = cycles(&[hbm, engine], gemms);
    assert!(alone[0].max(alone[1]) < both && both < alone[0] + alone[1], "{both} of {alone:?}");

    // The firmware of the native board runs the same operations.
    let model = Fixture::named("llama").gguf().unwrap();
    let run = json(&mut forebay("run", model, "--tokens 1 -n 2 --ignore-eos --profile"));
    let fixed =
        cycles(&[engine, "operation_cycles = 1000"], "/total") - cycles(&[engine], "/total");
    assert_eq!(fixed, 1000.0 * number(&run, "/profile/decode/total/calls"));
}

#[test]
fn a_board_that_is_not_there_is_planned_for_and_never_run() {
    let board = Board::with(&[]);
    assert_refused(&board.command("run", "--tokens 1").output().unwrap(), 1, &["[hardware]"]);
    assert_refused(&board.command("plan", "--cores 17").output().unwrap(), 1, &["16"]);

    let empty = scratch();
    let device = format!("pci:{}", empty.path().display());
    let hardware = format!("[hardware]\ndevice = {device:?}\nflash_command = [\"none\"]\n[rates]");
    let unplugged = Board::with(&[("[rates]", &hardware)]);
    assert_eq!(unplugged.plan("")["predicted_cycles"], board.plan("")["predicted_cycles"]);
    assert_refused(&unplugged.command("run", "--tokens 1").output().unwrap(), 1, &[&device]);

    let plan = Board::with_rates("").plan("");
    assert!(plan["assumptions"].to_string().contains("HBM takes no time"), "{plan}");
}

#[test]
fn a_bad_rate_is_refused_with_its_line() {
    for (new, words) in [
        ("core_flops_per_cycle = 0", "a rate must be"),
        ("core_flops_per_cycle = nan", "a rate must be"),
        ("core_flops_per_cycle = \"fast\"", "core_flops_per_cycle"),
        ("core_flops = 16", "unknown field `core_flops`"),
        ("", "missing field `core_flops_per_cycle`"),
    ] {
        let board = Board::with(&[("core_flops_per_cycle = 16", new)]);
        assert_refused(&board.command("plan", "").output().unwrap(), 1, &["line 2", words]);
    }
}
