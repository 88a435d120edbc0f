//! Fault injection: runs over a disk that fails, fills up, or answers short or late.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, slice, thread};

use fastrand::Rng;

use super::EngineError;
use super::tests::{FIRST, SPILLING, alone, decode, fixture, start, tokens};
use crate::pager::Direction;

const SEEDED_FAULTS: u64 = 200;

/// From a call's number, direction and true outcome, to the outcome that the pager is told.
type Fault = fn(u32, Direction, usize) -> io::Result<usize>;

#[test]
fn short_interrupted_and_refused_transfers_are_completed() {
    let model = fixture("llama");
    let tokens = tokens(SPILLING, 1);
    let expected = alone(&model, &tokens);
    let faults: [Fault; 3] = [
        |_, _, moved| Ok(moved.min(4096)),
        |call, _, moved| match call % 3 {
            0 => Err(io::ErrorKind::Interrupted.into()),
            _ => Ok(moved.min(1000 * (1 + call as usize % 16))),
        },
        |call, _, moved| match call {
            0 => Err(io::Error::from_raw_os_error(libc::EINVAL)),
            _ => Ok(moved),
        },
    ];
    for (fault, reader) in faults.into_iter().zip(["direct", "buffered", "buffered"]) {
        let mut engine = start(slice::from_ref(&model), false, fault);
        assert!(decode(&mut engine, FIRST, &tokens).unwrap() == expected);
        assert!(engine.totals().disk.spilled_bytes > 0);
        assert!(engine.reader().to_string().starts_with(reader));
    }
}

#[test]
fn a_failed_read_is_an_error_wherever_it_falls() {
    let model = fixture("llama");
    let tokens = tokens(30, 1);
    for failing in (0..60).step_by(3) {
        let fault = move |call, direction, moved| match direction {
            Direction::Read if call >= failing => Err(io::Error::from_raw_os_error(libc::EIO)),
            _ => Ok(moved),
        };
        let mut engine = start(slice::from_ref(&model), false, fault);
        let error = decode(&mut engine, FIRST, &tokens).unwrap_err().to_string();
        assert!(error.contains("Input/output error"), "{error}");
        assert!(matches!(decode(&mut engine, FIRST, &[1]), Err(EngineError::Broken)));
    }
}

#[test]
fn a_full_spill_disk_is_an_error() {
    let fault = |_, direction, moved| match direction {
        Direction::Write => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
        Direction::Read => Ok(moved),
    };
    let mut engine = start(&[fixture("llama")], false, fault);
    let error = decode(&mut engine, FIRST, &tokens(SPILLING, 1)).unwrap_err().to_string();
    assert!(error.contains("No space left") && error.contains("--spill-dir"), "{error}");
}

#[derive(Clone, Copy, Debug)]
enum DiskFault {
    Short,
    Slow,
    Interrupted,
    DirectRefused,
    ReadFails,
    FileEnds,
    DiskFull,
}

impl DiskFault {
    const ALL: [Self; 7] = [
        Self::Short,
        Self::Slow,
        Self::Interrupted,
        Self::DirectRefused,
        Self::ReadFails,
        Self::FileEnds,
        Self::DiskFull,
    ];

    fn inject(self, rng: &mut Rng, moved: usize) -> io::Result<usize> {
        let failure = |code| Err(io::Error::from_raw_os_error(code));
        match self {
            Self::Short => Ok(rng.usize(1..=moved)),
            Self::Slow => {
                thread::sleep(Duration::from_millis(rng.u64(1..20)));
                Ok(moved)
            }
            Self::Interrupted => failure([libc::EINTR, libc::EAGAIN][rng.usize(..2)]),
            Self::DirectRefused => failure(libc::EINVAL),
            Self::ReadFails => failure(libc::EIO),
            Self::FileEnds => Ok(0),
            Self::DiskFull => failure(libc::ENOSPC),
        }
    }

    /// What its error must say, if a run cannot recover from it.
    fn words(self) -> Option<&'static str> {
        match self {
            Self::ReadFails => Some("Input/output error"),
            Self::FileEnds => Some("end of file"),
            Self::DiskFull => Some("No space left"),
            _ => None,
        }
    }
}

#[test]
fn seeded_disk_faults_end_in_the_right_logits_or_a_clear_error() {
    let tokens = tokens(SPILLING, 1);
    let models = ["llama", "qwen3-moe"].map(fixture).map(|model| (alone(&model, &tokens), model));
    for seed in 0..SEEDED_FAULTS {
        let disk_fault = DiskFault::ALL[seed as usize % DiskFault::ALL.len()];
        let mut rng = Rng::with_seed(seed);
        // Only a long run spills, and so writes.
        let (faulty_direction, length, first) = match disk_fault {
            DiskFault::DiskFull => (Direction::Write, tokens.len(), rng.u32(..8)),
            _ => (Direction::Read, 12, rng.u32(..60)),
        };
        let last =
            first + if matches!(disk_fault, DiskFault::DirectRefused) { 0 } else { rng.u32(..6) };
        let (expected, model) = &models[rng.usize(..2)];
        let calls = Arc::new(AtomicU32::new(0));
        let counted = Arc::clone(&calls);
        let fault = move |_, direction, moved| {
            let is_due = direction == faulty_direction
                && (first..=last).contains(&counted.fetch_add(1, Relaxed));
            if is_due { disk_fault.inject(&mut rng, moved) } else { Ok(moved) }
        };

        let mut engine = start(slice::from_ref(model), false, fault);
        let mut rows = tokens[..length].iter().zip(expected);
        let outcome = rows.try_for_each(|(&token, expected)| {
            let row = decode(&mut engine, FIRST, &[token]).map_err(|error| error.to_string())?;
            assert!(row[0] == *expected, "seed {seed}: {disk_fault:?} changed the logits");
            Ok::<_, String>(())
        });
        assert!(calls.load(Relaxed) > first, "seed {seed}: {disk_fault:?} was never injected");
        match (outcome, disk_fault.words()) {
            (Ok(()), None) => {}
            (Err(error), Some(words)) if error.contains(words) => {}
            (outcome, _) => panic!("seed {seed}: {disk_fault:?} gave {outcome:?}"),
        }
    }
}
