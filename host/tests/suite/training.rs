//! Training: the segmented GEMM and the expert layer against PyTorch's autograd.

use std::path::Path;

use forebay::MoeExpertStrategy::{self, Auto, Scalar, TensorCore};
use forebay::training::{Element, ExpertLayer, Router, SegmentedGemm, Stack, Wanted, bf16, f16};
use forebay::{ErrorKind, Options};
use forebay_shared::weight::WeightType;

use crate::fixture::{KIB, floats, options};
use crate::rewrite::{Tensors, read_safetensors};

const OFFSETS: [usize; 6] = [0, 0, 37, 37, 38, 45];

trait Number: Element + Into<f32> {
    /// The largest error, as a share of an array's largest value.
    const TOLERANCE: f32;

    fn of(value: f32) -> Self;
}

macro_rules! numbers {
    ($($number:ty: $tolerance:literal, $of:expr;)*) => {$(
        impl Number for $number {
            const TOLERANCE: f32 = $tolerance;

            fn of(value: f32) -> Self {
                $of(value)
            }
        }
    )*};
}

numbers! {
    f32: 2e-6, std::convert::identity;
    f16: 1e-3, f16::from_f32;
    bf16: 1e-2, bf16::from_f32;
}

/// Arrays under the names that the fixture has for them.
type Results = Vec<(String, Vec<f32>)>;

struct Reference(Tensors);

impl Reference {
    fn read() -> Self {
        let path =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/gradients.safetensors");
        Self(read_safetensors(&path))
    }

    fn array<T: Number>(&self, name: &str) -> Vec<T> {
        floats(&self.0[name].bytes).into_iter().map(T::of).collect()
    }

    fn shape(&self, name: &str) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.0[name].shape[axis] as usize)
    }

    fn gemm<T: Number>(&self, options: &Options) -> SegmentedGemm<T> {
        let weights = self.array("gemm.w");
        SegmentedGemm::new(options, Stack::new(self.shape("gemm.w"), &weights), 50)
            .unwrap_or_else(|error| panic!("{error}"))
    }

    fn run_gemm<T: Number>(&self, options: &Options) -> Results {
        let mut gemm = self.gemm::<T>(options);
        let x = self.array("gemm.x");
        let dy = self.array("gemm.dy");
        let y = gemm.forward(&x, &OFFSETS).unwrap();
        let dx = gemm.backward(&x, &OFFSETS, &dy, Wanted::ALL).unwrap().input.unwrap();
        let found = [("y", wide(y)), ("dx", wide(dx)), ("dw", gemm.weight_gradient().unwrap())];
        found.map(|(name, values)| (format!("gemm.{name}"), values)).into()
    }

    fn layer<T: Number>(&self, options: &Options, router: &str) -> ExpertLayer<T> {
        let router = match router {
            "softmax" => Router::softmax(2),
            "renormalized" => Router::softmax(2).renormalized(),
            _ => Router::sigmoid(2)
                .grouped(2, 1)
                .choice_bias(&self.array("layer.bias"))
                .renormalized()
                .scaled(2.5),
        };
        let stacks = ["layer.gate", "layer.up", "layer.down"]
            .map(|name| (self.shape(name), self.array(name)));
        let stacks = stacks.each_ref().map(|(shape, values)| Stack::new(*shape, values));
        ExpertLayer::new(options, &router, stacks, 41).unwrap_or_else(|error| panic!("{error}"))
    }

    fn run_layer<T: Number>(&self, layer: &mut ExpertLayer<T>, router: &str) -> Results {
        let y = layer.forward(&self.array("layer.x"), &self.array("layer.logits")).unwrap();
        let gradients = layer.backward(&self.array("layer.dy"), Wanted::ALL).unwrap();
        let inputs = [wide(y), wide(gradients.input.unwrap()), gradients.router_logits.unwrap()];
        let names = ["y", "dx", "dlogits", "dgate", "dup", "ddown"]
            .map(|name| format!("layer.{router}.{name}"));
        names.into_iter().zip(inputs.into_iter().chain(layer.weight_gradients().unwrap())).collect()
    }

    fn assert_matches<T: Number>(&self, options: &Options) {
        let mut results = self.run_gemm::<T>(options);
        for router in ["softmax", "renormalized", "grouped"] {
            results.extend(self.run_layer(&mut self.layer::<T>(options, router), router));
        }
        for (name, found) in results {
            let expected = self.array::<f32>(&name);
            let bound = T::TOLERANCE * expected.iter().fold(0.0, |max, value| value.abs().max(max));
            let error =
                found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
            assert!(
                found.len() == expected.len() && error <= Some(bound),
                "{name}: {error:?} of {bound} with {options:?}"
            );
            // What no row chose has no gradient at all.
            let is_stack = self.0[&name].shape.len() == 3;
            assert!(
                !is_stack
                    || found.iter().zip(expected).all(|(&a, b)| b != 0.0 || a.abs() <= bound / 1e3)
            );
        }
    }

    fn assert_all_pairs_match<T: Number>(
        &self,
        options: &Options,
        strategies: &[MoeExpertStrategy],
    ) {
        for (&forward, &backward) in
            strategies.iter().flat_map(|a| strategies.iter().map(move |b| (a, b)))
        {
            self.assert_matches::<T>(
                &options.clone().expert_strategy(forward).expert_backward_strategy(backward),
            );
        }
    }
}

fn wide<T: Number>(values: Vec<T>) -> Vec<f32> {
    values.into_iter().map(Into::into).collect()
}

/// Every type, with the strategies that `options` has.
pub fn assert_gradients_match_by_default(options: &Options) {
    let reference = Reference::read();
    reference.assert_matches::<f32>(options);
    reference.assert_matches::<f16>(options);
    reference.assert_matches::<bf16>(options);
}

/// Every type, and every pair of the strategies that the board has.
pub fn assert_gradients_match(options: &Options, has_matrix_unit: bool) {
    let reference = Reference::read();
    reference.assert_all_pairs_match::<f32>(options, &[Auto, Scalar]);
    reference.assert_all_pairs_match::<f16>(options, &[Auto, Scalar]);
    reference.assert_all_pairs_match::<bf16>(
        options,
        &[Auto, Scalar, TensorCore][..2 + usize::from(has_matrix_unit)],
    );
}

#[test]
fn gradients_match_autograd_for_every_pair_of_strategies() {
    assert_gradients_match(
        &options(),
        crate::fixture::kernels().isa().has_matrix_unit_for(WeightType::Bf16),
    );
}

#[test]
fn a_strategy_that_the_type_lacks_is_refused_for_either_pass() {
    for options in
        [options().expert_strategy(TensorCore), options().expert_backward_strategy(TensorCore)]
    {
        let error = SegmentedGemm::new(&options, Stack::new([1, 1, 1], &[1.0f32]), 1).unwrap_err();
        assert!(error.kind() == ErrorKind::Usage && error.to_string().contains("F32"), "{error}");
    }
}

fn assert_same_bits<T: Number>() {
    let reference = Reference::read();
    let run = |options: &Options| {
        let mut layer = reference.layer::<T>(options, "grouped");
        let mut results =
            [reference.run_gemm::<T>(options), reference.run_layer(&mut layer, "grouped")].concat();
        layer.sgd_step(0.125).unwrap();
        results.extend(reference.run_layer(&mut layer, "grouped"));
        let weights = layer.weights().unwrap().into_iter().flat_map(wide);
        results
            .into_iter()
            .flat_map(|(_, values)| values)
            .chain(weights)
            .map(f32::to_bits)
            .collect::<Vec<_>>()
    };
    let plain = run(&options());
    let small = options().hbm(200 * KIB);
    for options in [
        options().cores(1),
        options().cores(5).sram(200 * KIB),
        small.clone(),
        small.clone().host_cache(64 * KIB),
        small.host_cache(0).staged(true).sram(64 * KIB),
        options().hbm(0).sram(320 * KIB),
    ] {
        assert!(run(&options) == plain, "{options:?}");
    }
}

#[test]
fn no_cap_or_core_count_changes_a_bit() {
    assert_same_bits::<f32>();
    assert_same_bits::<bf16>();
}

#[test]
fn an_sgd_step_takes_the_gradient_from_the_weights_on_the_board() {
    let reference = Reference::read();
    let mut gemm = reference.gemm::<f32>(&options());
    assert_eq!(gemm.sgd_step(0.5).unwrap_err().kind(), ErrorKind::Usage);
    let x = reference.array("gemm.x");
    let dy = reference.array("gemm.dy");
    assert!(gemm.backward(&x, &OFFSETS, &dy, Wanted::INPUT).unwrap().input.is_some());
    assert!(gemm.weight_gradient().is_err());
    assert!(gemm.backward(&x, &OFFSETS, &dy, Wanted::WEIGHTS).unwrap().input.is_none());
    gemm.sgd_step(0.5).unwrap();
    let before = reference.array::<f32>("gemm.w");
    let dw = reference.array::<f32>("gemm.dw");
    let expected = before.iter().zip(dw).map(|(w, dw)| w - 0.5 * dw);
    assert!(gemm.weights().unwrap().iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5));
}

#[test]
fn empty_segments_read_nothing_and_leave_no_stale_value() {
    let weights = [f32::NAN, 2.0, f32::NAN, 3.0];
    let mut gemm = SegmentedGemm::new(&options(), Stack::new([4, 1, 1], &weights), 8).unwrap();
    let poison = |gemm: &mut SegmentedGemm<f32>| {
        let nans = [f32::NAN; 8];
        let offsets = [0, 2, 4, 6, 8];
        gemm.forward(&nans, &offsets)
            .and_then(|_| gemm.backward(&nans, &offsets, &nans, Wanted::ALL))
            .unwrap();
    };
    let ones = [1.0; 6];
    let offsets = [0, 0, 5, 5, 6];
    poison(&mut gemm);
    assert_eq!(gemm.forward(&ones, &offsets).unwrap(), [2.0, 2.0, 2.0, 2.0, 2.0, 3.0]);
    let dx = gemm.backward(&ones, &offsets, &ones, Wanted::ALL).unwrap().input.unwrap();
    assert_eq!(
        (dx, gemm.weight_gradient().unwrap()),
        (vec![2.0, 2.0, 2.0, 2.0, 2.0, 3.0], vec![0.0, 5.0, 0.0, 1.0])
    );

    poison(&mut gemm);
    assert_eq!(gemm.forward(&[], &[0; 5]).unwrap(), [0.0; 0]);
    gemm.backward(&[], &[0; 5], &[], Wanted::ALL).unwrap();
    assert_eq!(gemm.weight_gradient().unwrap(), [0.0; 4]);
}

#[test]
fn bad_offsets_and_shapes_are_refused_and_leave_the_board_usable() {
    let mut gemm = SegmentedGemm::new(&options(), Stack::new([2, 1, 2], &[1.0f32; 4]), 3).unwrap();
    for (values, offsets, words) in [
        (6, &[][..], "0 of them"),
        (6, &[0, 3], "2 of them"),
        (6, &[0, 4, 3], "fall from 4 to 3"),
        (6, &[0, usize::MAX, 3], "fall from"),
        (6, &[1, 2, 3], "run from 1 to 3"),
        (6, &[0, 1, 2], "run from 0 to 2"),
        (6, &[0, 1, 4], "run from 0 to 4"),
        (5, &[0, 1, 2], "X has 5 values"),
        (8, &[0, 1, 4], "room for 3"),
    ] {
        let x = vec![1.0; values];
        for error in [
            gemm.forward(&x, offsets).unwrap_err(),
            gemm.backward(&x, offsets, &[1.0; 3], Wanted::ALL).unwrap_err(),
        ] {
            assert!(
                error.kind() == ErrorKind::Usage && error.to_string().contains(words),
                "{error}"
            );
        }
    }
    assert_eq!(gemm.forward(&[1.0; 6], &[0, 1, 3]).unwrap(), [2.0; 3]);
}

#[test]
fn a_layer_refuses_what_it_cannot_do() {
    let stacks = [Stack::new([4, 1, 1], &[1.0f32; 4]); 3];
    let new = |options, router| ExpertLayer::new(&options, &router, stacks, 1000);
    let softmax = Router::softmax;
    for router in [
        softmax(0),
        softmax(5),
        softmax(1).grouped(3, 1),
        softmax(3).grouped(2, 1),
        softmax(1).choice_bias(&[0.0]),
    ] {
        assert_eq!(new(options(), router).unwrap_err().kind(), ErrorKind::Usage);
    }
    for options in [options().hbm(64 * KIB), options().sram(KIB), options().memory(64 * KIB)] {
        assert_eq!(new(options, softmax(1)).unwrap_err().kind(), ErrorKind::DoesNotFit);
    }
    let mut layer = new(options(), softmax(1)).unwrap();
    layer.forward(&[1.0], &[0.0; 4]).unwrap();
    assert!(
        layer.backward(&[1.0], Wanted::ALL).is_ok() && layer.backward(&[1.0], Wanted::ALL).is_err()
    );
}
