//! The weights that are trained, their gradients, and the SGD step between them.

use forebay_planner::graph::{Builder, View, Weight, WeightId};
use forebay_shared::plan::ProgramId;
use forebay_shared::weight::WeightType;

use super::trainer::{Direction, RoutedRows, Trainer};
use crate::Error;

pub(super) struct Parameters<const N: usize> {
    pub weights: [WeightId; N],
    pub gradients: [WeightId; N],
    learning_rate: View,
    /// Whether a backward pass has written the gradients.
    has_gradients: bool,
}

impl<const N: usize> Parameters<N> {
    /// Declares the weights before their gradients, so that they get the faster memory.
    pub fn declare(builder: &mut Builder, ty: WeightType, stacks: [(&str, [u32; 3]); N]) -> Self {
        let weights = stacks.map(|(name, shape)| builder.weight(Weight::mutable(name, ty, shape)));
        let gradients = stacks.map(|(name, shape)| {
            builder.weight(Weight::mutable(&format!("{name}.gradient"), WeightType::F32, shape))
        });
        let learning_rate = builder.host_value("learning_rate", 1);
        Self { weights, gradients, learning_rate, has_gradients: false }
    }

    /// Adds the phase that [`sgd_step`](Self::sgd_step) runs.
    pub fn sgd_phase(&self, builder: &mut Builder) -> ProgramId {
        builder.begin_phase(&[self.learning_rate]);
        for (weight, gradient) in self.weights.into_iter().zip(self.gradients) {
            builder.sgd_step(weight, gradient, self.learning_rate);
        }
        builder.end_phase(&[])
    }

    /// Runs the `phase` that writes the gradients. Those of no rows are zero.
    pub fn compute_gradients(
        &mut self,
        trainer: &mut Trainer,
        phase: ProgramId,
        routed: RoutedRows,
    ) -> Result<(), Error> {
        trainer.run(phase, Direction::Backward, routed)?;
        if routed.rows == 0 {
            self.gradients.iter().try_for_each(|&gradient| trainer.zero_weight(gradient))?;
        }
        self.has_gradients = true;
        Ok(())
    }

    pub fn sgd_step(
        &self,
        trainer: &mut Trainer,
        phase: ProgramId,
        learning_rate: f32,
    ) -> Result<(), Error> {
        self.check_gradients()?;
        trainer.write(self.learning_rate, &[learning_rate]);
        trainer.run(phase, Direction::Backward, RoutedRows::unrouted(1))
    }

    pub fn check_gradients(&self) -> Result<(), Error> {
        let missing =
            || Error::usage("the weights have no gradient yet\nrun a backward pass that wants it");
        self.has_gradients.then_some(()).ok_or_else(missing)
    }
}
