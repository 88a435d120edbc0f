//! Times the machine's limits and the GEMM kernels, and prints one number for each probe.
//!
//!     probe THREADS SECONDS PROBE...
//!
//! A probe is `bandwidth` (bytes a second), `peak` (FP32 operations a second) or `TYPE:M:N:K`, the
//! GEMM of `M` rows of activations with `N` rows of `K` weights (operations a second).
//! `FOREBAY_ISA` names the instruction set.

#[expect(dead_code, reason = "`tiles` needs a part of it")]
#[path = "../../src/atomics.rs"]
mod atomics;
mod gemm;
mod limits;
mod memory;
// The executor's own tile scheduler.
#[allow(unused)]
#[path = "../../src/executor/tiles.rs"]
mod tiles;
mod timer;

use std::env;
use std::time::Duration;

use forebay_firmware::kernels::{Isa, Kernels};
use forebay_shared::weight::WeightType;

use crate::timer::Timer;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [threads, seconds, probes @ ..] = &arguments[..] else {
        eprintln!("`cargo xtask bench kernels` runs this program");
        return Ok(());
    };
    let timer =
        Timer { threads: threads.parse()?, length: Duration::try_from_secs_f64(seconds.parse()?)? };
    let kernels = match env::var("FOREBAY_ISA").ok().filter(|name| !name.is_empty()) {
        Some(name) => Isa::from_name(&name)
            .and_then(Kernels::new)
            .ok_or(format!("FOREBAY_ISA is `{name}`, which this CPU does not have"))?,
        None => Kernels::best(),
    };
    for probe in probes {
        let rate = match probe.split(':').collect::<Vec<_>>()[..] {
            ["bandwidth"] => limits::bandwidth(timer),
            ["peak"] => limits::peak(timer, kernels.isa()),
            [name, m, n, k] => {
                let ty = WeightType::ALL.iter().find(|ty| ty.name() == name);
                let ty = *ty.ok_or(format!("there is no type {name}"))?;
                gemm::rate(timer, kernels, ty, [m.parse()?, n.parse()?, k.parse()?])
            }
            _ => return Err(format!("`{probe}` is not a probe").into()),
        };
        println!("{rate:.4e}");
    }
    Ok(())
}
