//! What the engine decides about MoE experts: their kernels, which layers the expert cache serves,
//! and which buffers it may borrow.

use forebay_shared::device::{Descriptor, GemmLayout};
use forebay_shared::plan::{BLOCK_BYTES, Chip, FrameRegion, PagePlacement, Program, ProgramId};
use forebay_shared::program::{Bank, ExpertKernel, Op, PageUse, Rows, WeightRecord};
use forebay_shared::weight::WeightType;

use super::error::EngineError;
use crate::device::Device;
use crate::pager::ExpertLayer;

/// The kernels that multiply by the weights of experts. All run on the board and sum in FP32.
///
/// The choice is made once, before the run. If the chosen kernel then fails, that is an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MoeExpertStrategy {
    /// The board's matrix engine, else its matrix instructions, if it has either for the weights'
    /// type. Else its vector instructions.
    #[default]
    Auto,
    /// One multiply-add at a time, on the cores: slow, and a reference for the others.
    Scalar,
    /// The board's matrix engine, or else its matrix instructions, which round activations to BF16.
    /// It is an error if the board has neither for the weights' type.
    TensorCore,
}

impl MoeExpertStrategy {
    /// The cores' kernel for weights of these types in GEMMs of these `layouts`, from what the board
    /// says of itself.
    // The `forebay` crate exports this type, and makes no promise about this method.
    #[doc(hidden)]
    pub fn kernel(
        self,
        device: &Device,
        layouts: &[GemmLayout],
        types: impl Iterator<Item = WeightType>,
    ) -> Result<ExpertKernel, EngineError> {
        let instructions = device.capabilities().matrix_instructions;
        let without_instructions: Vec<_> = types.filter(|&ty| !instructions.contains(ty)).collect();
        let engine_takes = |ty| {
            let engine = device.matrix_engine();
            engine.is_some_and(|it| layouts.iter().all(|&layout| it.types(layout).contains(ty)))
        };
        match (self, without_instructions.iter().find(|&&ty| !engine_takes(ty))) {
            (Self::Scalar, _) => Ok(ExpertKernel::SCALAR),
            (Self::TensorCore, Some(&ty)) => {
                let Descriptor { board, kernels, .. } = device.descriptor();
                let [board, kernels] = [board, kernels].map(|it| Descriptor::text(it).to_owned());
                Err(EngineError::NoMatrixUnit { board, kernels, ty })
            }
            _ if without_instructions.is_empty() => Ok(ExpertKernel::MATRIX),
            _ => Ok(ExpertKernel::VECTOR),
        }
    }
}

/// The kernel for each of a chip's programs. Each model has its own, so that a draft model's types
/// neither change the target's bits nor get its `strategy` refused.
pub(super) fn kernels(
    chip: &Chip,
    strategy: MoeExpertStrategy,
    choose: impl Fn(MoeExpertStrategy, Vec<WeightType>) -> Result<ExpertKernel, EngineError>,
) -> Result<Vec<ExpertKernel>, EngineError> {
    let programs = chip.plan.programs.len();
    if chip.has_phases() {
        return Ok(vec![choose(strategy, weight_types(chip, chip.programs()))?; programs]);
    }
    let of_program = |id: ProgramId| {
        let strategy = match strategy {
            MoeExpertStrategy::TensorCore if id.model() > 0 => MoeExpertStrategy::Auto,
            strategy => strategy,
        };
        let program = chip.program(id.index());
        // Only vector kernels take experts that are stored `[K, N]`.
        let is_transposed = program.ops().any(|op| matches!(op, Op::ExpertMatMulKn(_)));
        match strategy {
            MoeExpertStrategy::Auto if is_transposed => Ok(ExpertKernel::VECTOR),
            MoeExpertStrategy::TensorCore if is_transposed => Err(EngineError::TransposedExperts),
            _ => choose(strategy, weight_types(chip, [program])),
        }
    };
    (0..).flat_map(ProgramId::of_model).take(programs).map(of_program).collect()
}

/// The MoE layers in some of a chip's programs, each once.
fn layers<'a>(
    chip: &Chip,
    programs: impl IntoIterator<Item = Program<'a, [u32]>>,
) -> Vec<ExpertLayer> {
    let mut layers = Vec::<ExpertLayer>::new();
    for program in programs {
        for op in (0..).map_while(|index| program.op(index)) {
            let demands = op.check(&program).expect("the plan is verified");
            if matches!(op, Op::Announce(_)) && demands.rows != Rows::PREFETCH {
                layers.push(ExpertLayer::default());
            }
            // A cached copy of a mutable expert would go stale.
            if let Some(&PageUse::Experts(_, stack)) = demands.pages.first()
                && let Some(layer) = layers.last_mut()
                && !chip.pages.is_mutable(&stack)
            {
                layer.0.push(stack);
            }
        }
    }
    let name = |layer: &ExpertLayer| layer.0.first().map(|stack| stack.first_page);
    layers.retain(|layer| name(layer).is_some());
    layers.sort_by_key(name);
    layers.dedup_by_key(|layer| name(layer));
    layers
}

/// The layers whose experts are not all pinned on the device.
pub(super) fn paged_layers(chip: &Chip) -> Vec<ExpertLayer> {
    let is_paged = |stack: &WeightRecord| {
        let pages = stack.first_page.index()..stack.page(stack.matrices, 0).index();
        chip.pages.pages[pages].iter().any(|page| !matches!(page.home, PagePlacement::Device(..)))
    };
    layers(chip, chip.programs()).into_iter().filter(|layer| layer.0.iter().any(is_paged)).collect()
}

/// The HBM that only the prefill programs of a chip's `models` use, if there is any.
pub(super) fn prefill_buffers(chip: &Chip, models: usize) -> Option<FrameRegion> {
    if chip.has_phases() {
        return None;
    }
    let bank = chip.plan.banks[Bank::HBM.index()];
    let mut decode_end = bank.buffers;
    for program in (0..models).map(|model| chip.program(ProgramId::decode(model).index())) {
        for buffer in program.buffers().filter(|buffer| buffer.bank == Bank::HBM) {
            let rows = u64::from(program.header.capacity(buffer.rows));
            decode_end = decode_end.max(buffer.offset + rows * u64::from(buffer.row_bytes));
        }
    }
    let offset = decode_end.next_multiple_of(BLOCK_BYTES);
    let bytes = bank.frames.saturating_sub(offset) / BLOCK_BYTES * BLOCK_BYTES;
    (bytes > 0).then_some(FrameRegion { bank: Bank::HBM, offset, bytes })
}

/// The types of the experts' matrices. Biases, which have one row, are only added.
fn weight_types<'a>(
    chip: &Chip,
    programs: impl IntoIterator<Item = Program<'a, [u32]>>,
) -> Vec<WeightType> {
    let stacks = layers(chip, programs).into_iter().flat_map(|layer| layer.0);
    stacks.filter(|stack| stack.rows > 1).filter_map(|stack| stack.weight_type()).collect()
}
