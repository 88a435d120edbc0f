//! This machine's chips: starts them, rings for a step, and sleeps until a board, a disk or another
//! machine stirs.

use std::io::Write;
use std::time::Instant;

use forebay_os::{Span, Watchdog, doorbell, platform, signals};
use forebay_planner::Planned;
use forebay_shared::device::Descriptor;
use forebay_shared::plan::ProgramId;

use super::chip::{RunningChip, StepInput, Totals};
use super::machines::{Machines, Message};
use super::relay::Relay;
use super::trace::{self, Trace};
use super::{EngineError, Setup, TierBytes, experts};
use crate::device::Device;
use crate::pager::{Backing, Pager};

pub(super) struct Group {
    pub chips: Vec<RunningChip>,
    pub relay: Relay,
    pub machines: Machines,
    trace: Option<Box<dyn Write + Send>>,
    peak_host_bytes: u64,
}

impl Group {
    pub fn start(planned: &Planned, setup: Setup<'_>) -> Result<Self, EngineError> {
        let Setup { board, staged, expert_strategy, files, spill_folder, queues, machines } = setup;
        let (plan, first) = (&planned.plan, machines.rank() * queues.len());
        let exchange =
            board.new_exchange_area(&plan.chips[0].plan.exchange)?.filter(|_| queues.len() > 1);
        let mut chips = Vec::new();
        for (number, (queue, direct)) in (first..).zip(queues) {
            let chip = &plan.chips[number];
            let board = board.with_exchange_area(exchange.clone(), &chip.plan.exchange);
            let device = Device::for_plan(&board, plan, number, staged)?;
            let kernel =
                expert_strategy.kernel(device.descriptor(), experts::weight_types(chip))?;
            let backing = Backing { files, spill_folder, queue, direct };
            let pager = Pager::new(chip, device.memory(), backing, experts::paged_layers(chip))?;
            chips.push(RunningChip::new(device, pager, (chip, &planned.shards[number]), kernel));
        }
        let endpoint = |chip: &RunningChip| {
            (plan.chips[chip.number].plan.exchange, chip.device.memory().tables.clone())
        };
        let relay = Relay::new(chips.iter().map(endpoint), exchange.is_some());
        Ok(Self { chips, relay, machines, trace: None, peak_host_bytes: 0 })
    }

    pub fn descriptor(&self) -> &Descriptor {
        self.chips[0].device.descriptor()
    }

    pub fn totals(&self) -> Totals {
        self.chips.iter().map(RunningChip::totals).reduce(Totals::beside).unwrap_or_default()
    }

    /// SRAM and HBM are those of the fullest chip.
    pub fn peak_bytes(&mut self) -> TierBytes {
        let host = platform::private_bytes(std::process::id()).unwrap_or(0);
        let add = |all: TierBytes, one: TierBytes| TierBytes {
            sram: all.sram.max(one.sram),
            hbm: all.hbm.max(one.hbm),
            host: all.host + one.host,
        };
        let now = TierBytes { host, ..TierBytes::default() };
        let now = self.chips.iter().map(RunningChip::peak_bytes).fold(now, add);
        self.peak_host_bytes = self.peak_host_bytes.max(now.host);
        TierBytes { host: self.peak_host_bytes, ..now }
    }

    /// Runs a step on this machine's chips.
    pub fn run(&mut self, planned: &Planned, input: &StepInput) -> Result<(), EngineError> {
        self.wait_until(|group| group.chips.iter_mut().all(|chip| chip.prepare(input)))?;
        self.chips.iter_mut().try_for_each(|chip| chip.begin(input))?;
        while self.chips.iter().any(RunningChip::is_running) {
            self.sleep()?;
            let mut has_posted = false;
            for chip in &mut self.chips {
                has_posted |= chip.serve(&planned.plan.chips[chip.number], input)?;
            }
            if has_posted {
                self.relay.forward(|packet| self.machines.broadcast(&Message::Packet(packet)));
                self.ring_all();
            }
        }
        if let Some(out) = &mut self.trace {
            let mut traces = self.chips.iter_mut().flat_map(|chip| &mut chip.trace);
            traces.try_for_each(|it| out.write_all(&it.take_text())).map_err(EngineError::Trace)?;
        }
        // Reading it costs a tenth of a millisecond, and it changes little after the first steps.
        if self.chips[0].totals().steps.is_power_of_two() {
            self.peak_bytes();
        }
        Ok(())
    }

    /// Keeps the pagers going, between steps, until `holds`.
    pub fn wait_until(&mut self, holds: impl Fn(&mut Self) -> bool) -> Result<(), EngineError> {
        loop {
            self.chips.iter_mut().try_for_each(|chip| chip.pager.pump().map(drop))?;
            if holds(self) {
                return Ok(());
            }
            self.sleep()?;
        }
    }

    /// Each chip's part of one result, with the first of its columns.
    pub fn results(
        &self,
        planned: &Planned,
        program: ProgramId,
        output: usize,
    ) -> impl Iterator<Item = (usize, Span)> {
        self.chips.iter().map(move |chip| {
            let columns = planned.shards[chip.number][program.model()].result;
            let part = chip.result(&planned.plan.chips[chip.number], program, columns, output);
            ((columns.column - planned.shards[0][program.model()].result.column) as usize, part)
        })
    }

    pub fn start_trace(&mut self, mut out: Box<dyn Write + Send>) -> std::io::Result<()> {
        out.write_all(trace::OPENING.as_bytes())?;
        let origin = Instant::now();
        for chip in &mut self.chips {
            chip.pager.take_transfers();
            chip.trace = Some(Trace::new(chip.number, origin)?);
        }
        self.trace = Some(out);
        Ok(())
    }

    pub fn finish_trace(&mut self) -> std::io::Result<()> {
        self.chips.iter_mut().for_each(|chip| chip.trace = None);
        let Some(mut out) = self.trace.take() else { return Ok(()) };
        out.write_all(trace::CLOSING.as_bytes()).and_then(|()| out.flush())
    }

    fn sleep(&mut self) -> Result<(), EngineError> {
        if let Some(signal) = signals::stop_request() {
            return Err(EngineError::Stopped(signal));
        }
        let own = self.chips.iter().flat_map(RunningChip::descriptors);
        let ready = doorbell::wait_for_any(own.chain(self.machines.poll_fd()), Watchdog::TICK);
        let ready = ready.map_err(EngineError::Wait)?;
        for (index, chip) in self.chips.iter_mut().enumerate() {
            chip.watch(ready[2 * index], self.relay.is_ahead(index))?;
        }
        let packets = self.machines.receive()?;
        packets.iter().for_each(|packet| self.relay.deliver(packet));
        if !packets.is_empty() {
            self.ring_all();
        }
        Ok(())
    }

    fn ring_all(&mut self) {
        self.chips.iter_mut().for_each(|chip| chip.device.link().ring());
    }
}
