//! `forebay plan`, plan files, and the planner as a library.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use forebay::planning::{self, GraphBuilder, Tier, WeightType};
use forebay::{ErrorKind, Model, Options};
use serde_json::{Value, json as value};

use crate::command_line::STREAMED;
use crate::fixture::{
    Fixture, KIB, MIB, assert_refused, bits, forebay, json, logits, options, scratch,
};
use crate::rewrite::configure;

/// The flags that `golden.plan` was made with, for the llama fixture's GGUF.
const GOLDEN_FLAGS: &str =
    "--memory 64MiB --cores 2 --sram 96KiB --hbm 160KiB --host-cache 64KiB --context 96";

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn text(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn save(model: &Path, flags: &str, file: &Path) {
    text(forebay("plan", model, flags).arg("-o").arg(file));
}

fn run_with(model: &Path, plan: &Path, flags: &str) -> Command {
    let mut command = forebay("run", model, &format!("--tokens 1,2,3 -n 3 --ignore-eos {flags}"));
    command.arg("--plan").arg(plan);
    command
}

#[test]
fn the_json_has_the_three_plans_and_what_a_run_then_reads() {
    let model = Fixture::named("llama").gguf().unwrap();
    let flags = format!("{STREAMED} --context 8 --no-speculation");
    let plan = json(&mut forebay("plan", &model, &flags));
    for (part, keys) in [
        ("memory", &["max_live_tensors", "peak_memory_bytes", "reuse_opportunities"][..]),
        ("residency", &["sram_bytes", "hbm_bytes", "reserve", "placed", "off_chip"]),
        ("manifest", &["chips", "chip_of", "slices", "collectives"]),
    ] {
        keys.iter().for_each(|key| assert!(!plan[part][key].is_null(), "no {part}.{key}"));
    }
    let off_chip = plan["residency"]["off_chip"].as_array().unwrap();
    assert!(off_chip.iter().any(|part| part["tensor"] == "blk.1.ffn_up.weight"));

    // Direct reads are whole blocks, which on pages of 16 KiB adds a quarter.
    let run = json(&mut forebay("run", &model, &format!("{flags} --tokens 1,2 -n 6 --ignore-eos")));
    let ratio = number(&run["disk_bytes_per_token"]) / number(&plan["bytes_per_token"]["disk"]);
    assert!((0.9..1.6).contains(&ratio), "{ratio}");
}

#[test]
fn the_table_names_the_smallest_budget_that_plans_and_runs() {
    let model = Fixture::named("llama").gguf().unwrap();
    let table = text(&mut forebay("plan", &model, "--memory 64MiB"));
    for word in ["SRAM", " RAM ", "host", "disk", "KV cache", "tokens/s, bound by the cores"] {
        assert!(table.contains(word), "no {word} in:\n{table}");
    }
    assert!(!table.contains("HBM") && !table.contains("bank"), "{table}");
    let smallest: u64 =
        table.split("--memory ").nth(1).unwrap().split("MiB").next().unwrap().parse().unwrap();
    let run = json(&mut forebay(
        "run",
        &model,
        &format!("--memory {smallest}MiB --tokens 1 --ignore-eos"),
    ));
    let peaks = ["sram", "hbm", "host"].map(|tier| number(&run["peak_bytes"][tier]));
    assert_eq!(run["finish"], "context-full");
    assert!(peaks.iter().sum::<f64>() <= (smallest * MIB) as f64, "{run}");
    let less = forebay("plan", &model, &format!("--memory {}MiB", smallest - 1)).output().unwrap();
    assert_refused(&less, 3, &[&format!("--memory {smallest}MiB")]);
}

#[test]
fn a_described_chip_is_bound_by_its_slowest_part() {
    let model = Fixture::named("llama").gguf().unwrap();
    let folder = scratch();
    let example = fs::read_to_string(in_crate("examples/chip.toml")).unwrap();
    let plan_with = |old: &str, new: &str, flags: &str| {
        let file = folder.path().join("chip.toml");
        fs::write(&file, example.replace(old, new)).unwrap();
        json(forebay("plan", &model, flags).arg("--chip").arg(file))
    };
    let small = "--cores 1 --sram 96KiB --hbm 0";
    for (old, new, flags, bound_by, cost) in [
        ("4TB/s", "1MB/s", "", "sram", "/bytes_per_token/sram"),
        ("800GB/s", "1MB/s", "--cores 1 --sram 96KiB", "hbm", "/bytes_per_token/hbm"),
        ("25GB/s", "1MB/s", small, "link", "/bytes_per_token/host"),
        ("7GB/s", "1MB/s", &format!("{small} --host-cache 0"), "disk", "/bytes_per_token/disk"),
        ("100e12", "1_000_000", "", "arithmetic", "/operations_per_token"),
    ] {
        let plan = plan_with(old, new, flags);
        assert_eq!(plan["bound_by"], bound_by);
        let rate =
            number(&plan["predicted_tokens_per_second"]) * number(plan.pointer(cost).unwrap());
        assert!((rate - 1e6).abs() < 1.0, "{bound_by}: {rate}");
    }

    // A multiplication and an addition for each parameter but the embedding, and a little
    // attention.
    let parameters = number(&json(&mut forebay("inspect", &model, ""))["parameters"]);
    let operations = number(&plan_with("", "", "")["operations_per_token"]);
    assert!((1.7..2.1).contains(&(operations / parameters)), "{operations} for {parameters}");
}

#[test]
fn measured_peaks_stay_within_the_plan_in_every_tier() {
    let caps = [
        "--memory 64MiB",
        STREAMED,
        "--memory 64MiB --sram 256KiB --hbm 0",
        "--memory 64MiB --sram 96KiB --staged",
    ];
    for fixture in ["llama", "gpt2", "lfm2"].map(Fixture::named) {
        for caps in caps {
            let flags =
                format!("{caps} --context 80 --ignore-eos --tokens {}", fixture.token_list());
            let run = json(
                forebay("run", fixture.gguf().unwrap(), &flags)
                    .arg("--spill-dir")
                    .arg(env!("CARGO_TARGET_TMPDIR")),
            );
            assert_eq!(run["finish"], "context-full");
            // Plain POSIX calls cannot tell the host's memory from the board's.
            let knows_host = cfg!(all(target_os = "linux", not(feature = "posix")));
            for tier in ["sram", "hbm"].into_iter().chain(knows_host.then_some("host")) {
                let [peak, planned] =
                    ["peak_bytes", "planned_bytes"].map(|key| number(&run[key][tier]));
                assert!(
                    peak <= planned && (peak > 0.0) == (planned > 0.0),
                    "{tier}, {caps}: {peak} of {planned}"
                );
            }
        }
    }
}

#[test]
fn a_saved_plan_is_followed_wherever_the_checkpoint_moves() {
    let fixture = Fixture::named("lfm2");
    let folder = scratch();
    let file = folder.path().join("saved");
    save(fixture.safetensors().unwrap().path(), STREAMED, &file);
    let moved = fixture.safetensors().unwrap();
    let saved = json(&mut forebay("inspect", &file, ""));
    let run = json(&mut run_with(moved.path(), &file, ""));
    assert_eq!((&saved["kind"], &saved["board"]), (&value!("plan"), &value!("native")));
    assert_eq!(
        (&run["residency"], &run["context"]),
        (&value!("dense-disk-stream"), &saved["context"])
    );
    assert_eq!(run["planned_bytes"]["hbm"], saved["residency"]["hbm_bytes"]);

    let [followed, fresh] = [options().plan(&file), options()]
        .map(|options| logits(moved.path(), &options, &fixture.tokens, 9));
    assert_eq!(bits(&followed), bits(&fresh));
}

#[test]
fn a_plan_for_several_chips_shows_each_share_and_runs() {
    let model = Fixture::named("llama").gguf().unwrap();
    let folder = scratch();
    let file = folder.path().join("two.plan");
    let table = text(forebay("plan", &model, "--chips 2 --memory 64MiB -o").arg(&file));
    assert!(table.contains("\nchip 0 ") && table.contains("\nchip 1 "), "{table}");
    let alone = json(&mut forebay("run", &model, "--tokens 1,2,3 -n 3 --ignore-eos"));
    assert_eq!(json(&mut run_with(&model, &file, ""))["tokens"], alone["tokens"]);
    assert_refused(&run_with(&model, &file, "--chips 1").output().unwrap(), 2, &["--chips 2"]);
}

#[test]
fn a_saved_plan_is_refused_with_any_other_checkpoint_board_or_choice() {
    let fixture = Fixture::named("llama");
    let folder = scratch();
    let model = fixture.safetensors().unwrap();
    let file = folder.path().join("saved.plan");
    save(model.path(), GOLDEN_FLAGS, &file);
    let refused = |model: &Path, flags: &str, status, word: &str| {
        assert_refused(
            &run_with(model, &file, flags).output().unwrap(),
            status,
            &["saved.plan", word],
        );
    };
    refused(&fixture.gguf().unwrap(), "", 1, "other tensors");
    refused(model.path(), "--board qemu-riscv64", 1, "\"native\"");
    refused(model.path(), "--cores 1", 2, "--cores 2");
    refused(model.path(), "--context 32", 2, "--context 96");
    refused(model.path(), "--sram 64KiB", 3, "--sram");
    refused(model.path(), "--memory 2MiB", 3, "--memory");

    let opened = Model::open(model.path()).unwrap();
    let with_draft = opened.load(&options().plan(&file).draft(opened.clone()));
    assert_eq!(with_draft.unwrap_err().kind(), ErrorKind::Usage);

    let [tuned, configured] = [(); 2].map(|()| fixture.safetensors().unwrap());
    let weights = tuned.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    let half = bytes.len() / 2;
    bytes[half..].iter_mut().for_each(|byte| *byte ^= 1);
    fs::write(weights, bytes).unwrap();
    refused(tuned.path(), "", 1, "other weights");
    configure(configured.path(), "rms_norm_eps", value!(0.125));
    refused(configured.path(), "", 1, "settings differ");

    text(
        forebay("plan", model.path(), "--chip")
            .arg(in_crate("examples/chip.toml"))
            .arg("-o")
            .arg(&file),
    );
    refused(model.path(), "", 1, "chip example");
}

#[test]
fn a_damaged_or_newer_plan_file_says_so() {
    let model = Fixture::named("llama").gguf().unwrap();
    let folder = scratch();
    let good = fs::read(in_crate("tests/fixtures/golden.plan")).unwrap();
    let file = folder.path().join("bad.plan");
    let changed = |at: usize| [&good[..at], &[good[at] + 1], &good[at + 1..]].concat();
    for (bytes, word) in [
        (Vec::new(), "cut short"),
        (good[..13].to_vec(), "cut short"),
        (good[..good.len() - 1].to_vec(), "cut short"),
        (changed(0), "not a Forebay plan"),
        (changed(8), "format version 2"),
        (changed(40), "checksum"),
        ([&good[..], b"more"].concat(), "4 bytes follow"),
    ] {
        fs::write(&file, bytes).unwrap();
        for mut command in [forebay("inspect", &file, ""), run_with(&model, &file, "")] {
            assert_refused(&command.output().unwrap(), 1, &["bad.plan", word, "forebay plan"]);
        }
    }
    assert_refused(
        &run_with(&model, folder.path(), "").output().unwrap(),
        1,
        &["not a regular file"],
    );
}

/// A failure here means that saved plans no longer load. `docs/formats.md` says what to do then.
#[test]
fn the_golden_plan_still_reads_writes_and_runs() {
    let fixture = Fixture::named("llama");
    let file = in_crate("tests/fixtures/golden.plan");
    let model = fixture.gguf().unwrap();
    if std::env::var_os("FOREBAY_NEW_GOLDEN").is_some() {
        save(&model, GOLDEN_FLAGS, &file);
    }
    let advice = "before a release, FOREBAY_NEW_GOLDEN=1 makes this test write a new one";
    let plan = planning::load(&file).expect(advice);
    let stored = fs::read(&file).unwrap();
    let written = plan.encode();
    assert!(stored[20..].starts_with(&written[20..]), "{advice}");
    assert!(run_with(&model, &file, "").output().unwrap().status.success(), "{advice}");

    let [followed, fresh] = [options().plan(&file), options()]
        .map(|options| logits(&model, &options, &fixture.tokens, 9));
    assert_eq!(bits(&followed), bits(&fresh));
}

/// Returns the page as Chromium has parsed it.
fn open_in_browser(page: &Path) -> String {
    let profile = scratch();
    let mut browser = Command::new("chromium");
    browser.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--dump-dom",
    ]);
    text(browser.arg(format!("--user-data-dir={}", profile.path().display())).arg(page))
}

/// The page of a model whose file name is markup.
fn draw(folder: &Path) -> PathBuf {
    let model = folder.join("<img src=x onerror=alert(1)>&amp;.gguf");
    let page = folder.join("plan.html");
    fs::copy(Fixture::named("llama").gguf().unwrap(), &model).unwrap();
    text(forebay("plan", &model, STREAMED).arg("--html").arg(&page));
    page
}

#[test]
fn the_page_stands_alone() {
    let page = fs::read_to_string(draw(scratch().path())).unwrap();
    for outside in ["<img", "<script", "<link", "href", "url(", "://"] {
        assert!(!page.contains(outside), "{outside}");
    }
}

#[test]
fn the_page_explains_its_axis_and_each_colour() {
    let page = fs::read_to_string(draw(scratch().path())).unwrap();
    for shown in ["log scale", "<li class=disk>read from the disk", "'>attention\n"] {
        assert!(page.contains(shown), "no {shown}");
    }
    for section in page.split("<section class=buffers>").skip(1) {
        for rest in section.split(" fill='").skip(1) {
            let colour = rest.split('\'').next().unwrap();
            assert!(section.contains(&format!("--colour: {colour}'")), "no key for {colour}");
        }
        for chart in section.split("<svg").skip(1) {
            assert!(
                chart.matches("<rect").count() > 1 && chart.contains("<rect x=0.0 "),
                "{chart}"
            );
        }
    }
}

#[test]
#[ignore = "needs chromium; `cargo xtask test` installs it and runs this"]
fn a_browser_finds_the_charts_and_takes_names_as_text() {
    let folder = scratch();
    let dom = open_in_browser(&draw(folder.path()));
    assert!(
        dom.contains("<h1>&lt;img src=x onerror=alert(1)&gt;&amp;amp;.gguf on native")
            && !dom.contains("<img")
    );
    for shown in [
        "<polyline points=",
        "<rect class=\"disk\"",
        "<title>blk.1.ffn_up.weight: ",
        "<title>layer.0.attention: ",
    ] {
        assert!(dom.contains(shown), "no {shown}");
    }
}

#[test]
fn a_graph_of_ones_own_is_planned_verified_and_saved() {
    let graph_with = |columns| {
        let mut graph = GraphBuilder::default();
        let table = graph.weight("table", WeightType::F16, [4096, 64], 0);
        let norm_weight = graph.weight("norm_weight", WeightType::F32, [1, 64], MIB);
        let mix = graph.weight("mix", WeightType::Q8_0, [64, columns], 2 * MIB);
        let hidden = graph.embed(table);
        let normal = graph.copy("normal", &hidden);
        let normal = graph.normalize(normal, norm_weight, 1e-5);
        let mixed = graph.linear("mixed", &normal, mix);
        let seen = graph.attention(&mixed, &normal, &hidden, 32);
        let gated = graph.multiply(seen, &hidden);
        graph.finish(&gated, table).unwrap()
    };
    let chip = Options::default()
        .cores(1)
        .sram(256 * KIB)
        .hbm(0)
        .host_cache(0)
        .memory(8 * MIB)
        .context(32);
    let plan = planning::verify(planning::plan(&graph_with(64), &chip).unwrap()).unwrap();
    let tier = |name| plan.residency.tier_of(0, plan.names.find(name).unwrap());
    assert_eq!(
        [tier("table"), tier("kv"), tier("mixed")],
        [Tier::Disk, Tier::Sram, Tier::Sram].map(Some)
    );

    let folder = scratch();
    let file = folder.path().join("own.plan");
    planning::save(&plan, &file).unwrap();
    assert_eq!(*planning::load(&file).unwrap(), *plan);
    assert!(text(&mut forebay("inspect", &file, "--tensors")).contains("mixed"));
    let foreign = run_with(&Fixture::named("llama").gguf().unwrap(), &file, "").output().unwrap();
    assert_refused(&foreign, 1, &["own graph"]);

    let misshapen = planning::plan(&graph_with(96), &chip).unwrap_err().to_string();
    assert!(misshapen.contains("shapes"), "{misshapen}");
    assert_eq!(
        planning::plan(&graph_with(64), &chip.sram(KIB)).unwrap_err().kind(),
        ErrorKind::DoesNotFit
    );
}
