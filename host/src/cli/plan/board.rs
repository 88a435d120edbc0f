//! What a board other than the native one holds beside its banks, and what its firmware says of it.

use forebay_driver::device::{BoardSpec, Device, DeviceError, EngineChoice};
use forebay_planner::PAGE_TABLE_BYTES;
use forebay_shared::description::Memory;
use forebay_shared::device::{EngineCapabilities, Layout};
use forebay_shared::plan::Plan;
use forebay_shared::size::Size;
use serde_json::{Value, json};

use crate::Error;

pub(super) struct BoardReport {
    /// Or the first line of why there is none.
    pub answer: Result<Answer, String>,
    /// From its description.
    firmware: Option<Firmware>,
    /// Where it is fixed.
    layout: Option<Layout>,
    table_room: Option<u64>,
    has_own_banks: bool,
    /// What the fullest chip's plan takes.
    table_bytes: u64,
    pages: u64,
    bank_bytes: [u64; 2],
}

/// What only a board's firmware knows.
pub(super) struct Answer {
    pub engine: Option<EngineCapabilities>,
    image_bytes: Option<u64>,
}

struct Firmware {
    memory: Memory,
    /// Each core has a stack, whether the plan uses the core or not.
    stacks: u64,
}

impl BoardReport {
    /// Boots the board if it can, and refuses a plan that a run on it would refuse.
    pub fn new(board: &BoardSpec, plan: &Plan, staged: bool) -> Result<Self, Error> {
        board.check_takes(plan.cores_per_chip(), staged)?;
        let rates = board.description().and_then(|file| file.rates);
        let has_rate = rates.is_some_and(|rates| rates.engine_multiply_adds_per_cycle.is_some());
        let is_predicted = has_rate && *board.engine() == EngineChoice::Board;
        let needs_answer = !matches!(board.engine(), EngineChoice::Auto | EngineChoice::Cpu);
        let answer = match Device::idle(board, 1, 0, 0) {
            Ok(device) => {
                let image_bytes = device.image().map(|image| image.payload_bytes.into());
                Ok(Answer { engine: device.matrix_engine().copied(), image_bytes })
            }
            Err(error @ DeviceError::NoEngine { .. }) => return Err(error.into()),
            Err(error) if needs_answer && !is_predicted => return Err(error.into()),
            Err(error) => Err(error.to_string().lines().next().unwrap_or_default().to_owned()),
        };
        let tables = plan
            .chips
            .iter()
            .map(|chip| (forebay_planner::table_bytes(&chip.plan), chip.pages.pages.len() as u64));
        let (table_bytes, pages) = tables.max().unwrap_or_default();
        let bank_bytes @ [sram, hbm] = [plan.residency.sram_bytes, plan.residency.hbm_bytes];
        board.check_holds(Layout::packed(table_bytes, sram, hbm))?;
        let file = board.description();
        Ok(Self {
            answer,
            firmware: file.map(|it| Firmware { memory: it.memory, stacks: it.cores.into() }),
            layout: board.fixed_layout(),
            table_room: board.memory().table_bytes,
            has_own_banks: board.memory().has_own_banks,
            table_bytes,
            pages,
            bank_bytes,
        })
    }

    fn image_bytes(&self) -> Option<u64> {
        self.answer.as_ref().ok()?.image_bytes
    }

    /// The control block, the tables, the banks and the firmware's RAM, as far as the plan uses them.
    fn total_bytes(&self) -> Option<u64> {
        let [sram, hbm] = self.bank_bytes;
        let control = Layout::packed(0, 0, 0).tables.offset;
        Some(
            self.firmware.as_ref()?.memory.firmware.bytes + control + self.table_bytes + sram + hbm,
        )
    }

    /// As labels and sentences.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let of = |used: u64, room: Option<u64>| match room {
            Some(room) => format!("{} of {}", Size(used), Size(room)),
            None => Size(used).to_string(),
        };
        let mut facts = Vec::new();
        if let Some(Layout { banks, .. }) = self.layout {
            let [sram, hbm] = [0, 1].map(|bank| of(self.bank_bytes[bank], Some(banks[bank].bytes)));
            let hbm = if banks[1].bytes > 0 { format!("HBM {hbm}") } else { "no HBM".to_owned() };
            let place = if self.has_own_banks { "outside" } else { "within" };
            facts.push(("banks", format!("SRAM {sram}, {hbm}; {place} --memory")));
        }
        let page_table = self.pages * PAGE_TABLE_BYTES;
        let tables = format!(
            "{}: {} for programs, {} for {} pages",
            of(self.table_bytes, self.table_room),
            Size(self.table_bytes - page_table),
            Size(page_table),
            self.pages
        );
        facts.push(("tables", tables));
        if let Some(Firmware { memory, stacks }) = &self.firmware {
            let beside_stacks =
                memory.firmware.bytes - stacks * (memory.stack_bytes + memory.guard_bytes);
            let image = match self.image_bytes() {
                Some(bytes) => format!("; its image is {}", Size(bytes)),
                None => format!("; the rest of it is assumed to fit in {}", Size(beside_stacks)),
            };
            let firmware = format!(
                "{} of RAM, with {stacks} x {} of stack and {} of guard{}",
                Size(memory.firmware.bytes),
                Size(memory.stack_bytes),
                Size(memory.guard_bytes),
                image
            );
            facts.push(("firmware", firmware));
        }
        let total = |bytes| format!("{} of RAM, with the control block", Size(bytes));
        facts.extend(self.total_bytes().map(|bytes| ("board in all", total(bytes))));
        facts
    }

    pub fn json(&self) -> Value {
        let room = |bank: usize| self.layout.map(|layout| layout.banks[bank].bytes);
        let firmware = self.firmware.as_ref().map(|Firmware { memory, stacks }| {
            json!({
                "ram_bytes": memory.firmware.bytes,
                "stack_bytes": stacks * memory.stack_bytes,
                "guard_bytes": stacks * memory.guard_bytes,
                "image_bytes": self.image_bytes(),
            })
        });
        json!({
            "sram": {"planned_bytes": self.bank_bytes[0], "room_bytes": room(0)},
            "hbm": {"planned_bytes": self.bank_bytes[1], "room_bytes": room(1)},
            "tables": {
                "planned_bytes": self.table_bytes,
                "room_bytes": self.table_room,
                "pages": self.pages,
            },
            "firmware": firmware,
            "total_bytes": self.total_bytes(),
            "banks_in_host_ram": !self.has_own_banks,
        })
    }
}
