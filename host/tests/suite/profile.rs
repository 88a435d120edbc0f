//! `--profile` and `--trace`: the counts against arithmetic on the fixtures' settings, and the
//! spans against each other. The driver's own tests hold the times, on a clock that they control.

use std::fs;

use serde_json::Value;

use crate::command_line::STREAMED;
use crate::fixture::{Fixture, forebay, json};

/// A prompt of 5 tokens in one step, then steps at positions 5 and 6.
const RUN: &str = "--tokens 3,4,5,6,7 -n 3 --ignore-eos --no-speculation";

fn profile_of(fixture: &str, flags: &str) -> Value {
    let model = Fixture::named(fixture).safetensors().unwrap();
    json(&mut forebay("run", model.path(), &format!("{RUN} --profile {flags}")))["profile"].take()
}

fn row<'a>(rows: &'a Value, name: &str) -> &'a Value {
    let found = rows.as_array().unwrap().iter().find(|row| row["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {rows}"))
}

#[test]
fn the_work_of_a_dense_model_is_what_its_settings_give() {
    // Hidden size 64, 4 query and 2 KV heads of 16, an MLP of 96, 101 tokens, 2 layers, in BF16.
    let projections = 2 * 64 * 64 + 2 * 32 * 64;
    let mlp = 3 * 96 * 64;
    let head = 101 * 64;
    let weights = 2 * (projections + mlp) + head;
    let per_position = 2 * 64;
    for flags in ["--cores 2", "--cores 1 --chips 2", STREAMED] {
        let profile = profile_of("llama", flags);
        let [prefill, decode] = [&profile["prefill"], &profile["decode"]];
        assert_eq!([&prefill["steps"], &decode["steps"]], [1, 2], "{flags}");

        // Only the prompt's last row goes through the last MLP and the head.
        let gemms = row(&prefill["operations"], "MatMul");
        assert_eq!(gemms["multiply_adds"], 5 * (2 * projections + mlp) + mlp + head, "{flags}");
        assert_eq!(gemms["weight_bytes"], 2 * weights);
        let attention = row(&prefill["operations"], "Attention");
        assert_eq!(attention["multiply_adds"], 2 * (1 + 2 + 3 + 4 + 5) * per_position);

        let layer = 2 * (projections + mlp) + (6 + 7) * per_position;
        for (name, multiply_adds) in
            [("input", 0), ("layer.0", layer), ("layer.1", layer), ("head", 2 * head)]
        {
            assert_eq!(row(&decode["layers"], name)["multiply_adds"], multiply_adds, "{name}");
        }
        // Keys and values in F16; then query, key, value, output, and two words for each head.
        let attention_bytes = (6 + 7) * 2 * 32 * 2 + 2 * 4 * (64 + 32 + 32 + 64 + 2 * 4);
        assert_eq!(row(&decode["operations"], "Attention")["bytes"], 2 * attention_bytes);
        for table in ["operations", "layers"] {
            let rows = decode[table].as_array().unwrap().iter();
            let cycles: u64 = rows.map(|row| row["cycles"].as_u64().unwrap()).sum();
            assert_eq!(decode["total"]["cycles"], cycles);
        }
    }
}

#[test]
fn only_the_chosen_experts_count() {
    // Each token takes 2 of 5 experts, of three 32 x 32 matrices in F16, in each of 2 layers.
    let per_token = 2 * 2 * 3 * 32 * 32;
    for flags in ["--cores 2", "--cores 1 --chips 2"] {
        let profile = profile_of("mixtral", flags);
        let experts = row(&profile["decode"]["operations"], "ExpertMatMul");
        assert_eq!(experts["multiply_adds"], 2 * per_token, "{flags}");
        assert_eq!(experts["weight_bytes"], 2 * 2 * per_token, "{flags}");
    }
}

#[test]
fn every_family_is_profiled_and_answers_as_it_does_without() {
    for fixture in Fixture::all() {
        let Some(model) = fixture.gguf() else { continue };
        let run = |flags| json(&mut forebay("run", &model, &format!("{RUN} --cores 2 {flags}")));
        let [plain, profiled] = ["", "--profile"].map(run);
        assert_eq!(plain["tokens"], profiled["tokens"], "{}", fixture.name);
        assert!(plain.get("profile").is_none());
        for layer in ["layer.0", "head"] {
            let layer = row(&profiled["profile"]["decode"]["layers"], layer);
            assert!(layer["multiply_adds"].as_u64() > Some(0), "{}: {layer}", fixture.name);
        }
    }
}

#[test]
fn the_table_goes_to_stderr() {
    let model = Fixture::named("llama").gguf().unwrap();
    let output = forebay("run", &model, &format!("{RUN} --profile")).output().unwrap();
    let table = String::from_utf8(output.stderr).unwrap();
    for words in ["prefill, 1 step", "decode, 2 steps", "mul-adds", "MatMul", "layer.1", "total"] {
        assert!(table.contains(words), "no `{words}` in {table}");
    }
    assert_eq!(String::from_utf8(output.stdout).unwrap().split(',').count(), 3);
}

#[test]
fn a_trace_names_tensors_and_keeps_each_core_and_its_dma_inside_their_operation() {
    let model = Fixture::named("llama").safetensors().unwrap();
    let file = model.path().join("trace.json");
    let flags = format!("{RUN} {STREAMED} --staged --trace");
    json(forebay("run", model.path(), &flags).arg(&file));
    let trace: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let spans_on = |track: &str| {
        let named = events.iter().find(|event| event["args"]["name"] == track).expect(track);
        Vec::from_iter(events.iter().filter(|it| it["ph"] == "X" && it["tid"] == named["tid"]))
    };
    let ends = |span: &Value| {
        let [start, length] = ["ts", "dur"].map(|key| (1e3 * span[key].as_f64().unwrap()).round());
        [start, start + length]
    };

    let kernels = spans_on("kernels");
    let down = "model.layers.1.mlp.down_proj.weight";
    let gemm = kernels.iter().find(|span| span["args"]["tensor"] == down).unwrap();
    assert_eq!([&gemm["name"], &gemm["args"]["layer"]], ["MatMul", "layer.1"]);
    assert!(spans_on("disk 0").iter().all(|read| read["args"]["tensor"] != ""));
    for track in ["core 0", "DMA, core 0"] {
        let spans = spans_on(track);
        assert!(spans.iter().any(|span| span["name"].as_str().unwrap().ends_with("proj.weight")));
        for span in spans {
            let [start, end] = ends(span);
            let mut ops = kernels.iter().filter(|op| op["args"]["op"] == span["args"]["op"]);
            assert!(ops.any(|op| ends(op)[0] <= start && end <= ends(op)[1]), "{span}");
        }
    }
}
