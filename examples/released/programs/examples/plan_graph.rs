//! Plans a graph of its own for a chip with 4 MiB of SRAM and no HBM, verifies the plan and saves it.

use forebay::Options;
use forebay::planning::{self, GraphBuilder, Tier, WeightType};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut graph, mut end) = (GraphBuilder::default(), 0);
    let mut weight = |graph: &mut GraphBuilder, name: &str, [rows, columns]: [u32; 2]| {
        let offset = end;
        end += 2 * u64::from(rows * columns);
        graph.weight(name, WeightType::Bf16, [rows, columns], offset)
    };
    let table = weight(&mut graph, "table", [8192, 512]);
    let mut hidden = graph.embed(table);
    for layer in 0..4 {
        graph.scope(&format!("layer.{layer}"));
        let up = weight(&mut graph, &format!("up.{layer}"), [2048, 512]);
        let down = weight(&mut graph, &format!("down.{layer}"), [512, 2048]);
        let wide = graph.linear("wide", &hidden, up);
        let wide = graph.silu(wide);
        let narrow = graph.linear("narrow", &wide, down);
        hidden = graph.add(hidden, &narrow);
    }
    let graph = graph.finish(&hidden, table)?;

    let chip = Options::default().cores(2).sram(4 << 20).hbm(0).memory(64 << 20);
    let plan = planning::verify(planning::plan(&graph, &chip)?)?;
    let table = plan.names.find("table").ok_or("the plan names every tensor")?;
    assert_eq!(plan.residency.tier_of(0, table), Some(Tier::Host));

    let path = std::env::temp_dir().join("graph.plan");
    planning::save(&plan, &path)?;
    println!("{}: buffers take {} bytes", path.display(), plan.memory[1].peak_memory_bytes);
    Ok(())
}
