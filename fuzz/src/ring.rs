//! Messages, as each side takes them from a ring that the other has written.

use std::fmt::Debug;
use std::sync::LazyLock;

use forebay_shared::device::{Command, Consumer, Event, LogLine, Producer, Ring};
use forebay_shared::plan::{Chip, Plan};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::accepted;
use crate::bench_board::{self, Script, overwrite};

const ENTRY_BYTES: usize = 128;
/// The part of the input that is one command. None is longer.
const COMMAND_BYTES: usize = 16;

static CHIP: LazyLock<Chip> = LazyLock::new(|| {
    let golden = include_bytes!("../../host/tests/fixtures/golden.plan");
    Plan::decode(golden).unwrap().chips.remove(0)
});

/// Reads the input as the memory of each kind of ring. Then it takes it as two commands and the
/// tables of a step, for a firmware that holds a sound plan.
pub fn ring(input: &[u8]) -> bool {
    drain::<Command>(input);
    drain::<LogLine>(input);
    for event in drain::<Event>(input) {
        match event {
            Event::Failed(failure) => drop(failure.to_string()),
            Event::ExpertsChosen { experts, .. } => assert!(experts.iter().is_sorted()),
            _ => {}
        }
    }
    let Some((commands, tables)) = input.split_at_checked(2 * COMMAND_BYTES) else { return false };
    let commands = commands.chunks(COMMAND_BYTES).map(Vec::from).collect();
    bench_board::serve(&CHIP, Script { commands, step_tables: tables.to_vec() })
}

/// The messages in a ring whose indices and entries are `input`. Each must pass through it again.
fn drain<M: Serialize + DeserializeOwned + PartialEq + Debug>(input: &[u8]) -> Vec<M> {
    let Some((&[produced, consumed], entries)) = input.split_first_chunk() else { return vec![] };
    let mut memory = vec![0; ENTRY_BYTES];
    for (at, index) in [(0, produced), (64, consumed)] {
        memory[at..at + 4].copy_from_slice(&i32::from(index as i8).to_le_bytes());
    }
    memory.extend(entries);
    let ring = Ring::<M>::default();
    overwrite(&ring, 0, &memory);

    let mut consumer = Consumer::follow(&ring);
    let messages: Vec<M> = (0..9).filter_map(|_| accepted(consumer.pop(&ring))?).collect();
    for message in &messages {
        let ring = Ring::default();
        Producer::default().push(&ring, message).unwrap();
        assert_eq!(Consumer::default().pop(&ring).unwrap().as_ref(), Some(message));
    }
    messages
}
