//! The operations. Each applies to every row of its buffers, and is skipped when they have none.

use bytemuck::{Pod, Zeroable};

use super::unit::Unit;
use super::{Gating, PageSetId, Routing, Segments, View, WeightId};
use crate::device::MAX_CHIPS;
use crate::image;

code! {
    /// The fused epilogue: how a result `y`, already scaled, combines with its destination `d`.
    Epilogue {
        /// `d = y`
        STORE = 0,
        /// `d = d + y`
        ADD = 1,
        /// `d = d * y`
        MULTIPLY = 2,
        /// `d = silu(d) * y`
        SILU_GATE = 3,
        /// `d = gelu(d) * y`, with the tanh form of GELU.
        GELU_GATE = 4,
    }
}

code! {
    /// A collective: how the chips' shards of a value become the whole.
    CollectiveOp {
        /// All-gather: the shards are consecutive runs of columns.
        ALL_GATHER = 0,
        /// All-reduce: each shard is as wide as the whole, or empty. They are added in the order of
        /// the chips.
        ALL_REDUCE = 1,
    }
}

code! {
    /// An activation function.
    Function {
        /// `x * sigmoid(x)`
        SILU = 0,
        /// The tanh form of GELU.
        GELU = 1,
        /// `1 / (1 + exp(-x))`
        SIGMOID = 2,
    }
}

/// A normalisation: LayerNorm if it has a bias, else RMSNorm.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Norm {
    /// The norm weight: one row. A wider input is normalised in groups of this width, such as
    /// heads.
    pub weight: WeightId,
    /// One row of offsets, or none.
    pub bias: WeightId,
    /// Added to the mean square.
    pub epsilon: f32,
    /// Added to each norm weight; some families store it less one.
    pub gain_offset: f32,
}

impl Norm {
    /// No normalisation.
    pub const NONE: Self = Self::rms(WeightId::NONE, 0.0);

    /// RMSNorm.
    pub const fn rms(weight: WeightId, epsilon: f32) -> Self {
        Self::layer(weight, WeightId::NONE, epsilon)
    }

    /// LayerNorm.
    pub const fn layer(weight: WeightId, bias: WeightId, epsilon: f32) -> Self {
        Self { weight, bias, epsilon, gain_offset: 0.0 }
    }
}

/// An operation as a program stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct OpRecord {
    /// The kind in the low half, and the [`Unit`] in the high one.
    kind: u32,
    body: [u32; 23],
}

impl OpRecord {
    /// The number of its kind of operation.
    pub const fn kind(&self) -> u32 {
        self.kind & 0xffff
    }

    /// The unit that the plan assigns it to.
    pub const fn unit(&self) -> Unit {
        Unit::from_bits(self.kind >> 16)
    }

    /// The same operation on another unit.
    #[must_use]
    pub const fn on(self, unit: Unit) -> Self {
        Self { kind: self.kind() | unit.bits() << 16, ..self }
    }
}

/// Declares each operation's record, and the enum over them. `as` names a variant that differs
/// from its record: patterns and traces use the variant's name, so it cannot change.
macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident = $kind:literal $(as $variant:ident)? { $($fields:tt)* })*) => {
        operations!(@named $($(#[$doc])* [$($variant)? $name] $name = $kind { $($fields)* })*);
    };
    (@named $(
        $(#[$doc:meta])* [$variant:ident $($_record:ident)?] $name:ident = $kind:literal
        { $($fields:tt)* }
    )*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($fields)* }

            const _: () = assert!(size_of::<$name>() < size_of::<OpRecord>());

            impl From<$name> for Op {
                fn from(op: $name) -> Self {
                    Self::$variant(op)
                }
            }
        )*

        /// One operation of a program.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Op {
            $($(#[$doc])* $variant($name),)*
        }

        /// An operation without its operands. Its number is the kind that programs store.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum OpKind {
            $($(#[$doc])* $variant = $kind,)*
            /// What [`Attention`] needs besides for a step's [branch rows](crate::device::BranchRow).
            /// No record has this kind. An image without it verifies only chains of draft tokens.
            TreeAttention = 62,
            /// What [`Attention`] needs besides for a Q8_0 KV cache. An image lists it and a board
            /// states it like an operation, but no record has this kind.
            KvQ8_0 = 63,
            /// What a router needs besides for [`Scoring::SQRT_SOFTPLUS`](super::Scoring). No record
            /// has this kind.
            SqrtSoftplus = 113,
        }

        impl OpKind {
            /// Every kind.
            pub const ALL: &[Self] =
                &[$(Self::$variant,)* Self::TreeAttention, Self::KvQ8_0, Self::SqrtSoftplus];

            /// Its name, for traces, errors and a board's description.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($variant),)*
                    Self::TreeAttention => "TreeAttention",
                    Self::KvQ8_0 => "KvQ8_0",
                    Self::SqrtSoftplus => "SqrtSoftplus",
                }
            }
        }

        impl Op {
            /// The operation's kind.
            pub const fn kind(&self) -> OpKind {
                match self {
                    $(Self::$variant(_) => OpKind::$variant,)*
                }
            }

            /// The operation's name, for traces and errors.
            pub const fn name(&self) -> &'static str {
                self.kind().name()
            }

            /// The stored form.
            pub fn encode(&self) -> OpRecord {
                let (kind, fields): (u32, &[u32]) = match self {
                    $(Self::$variant(op) => ($kind, bytemuck::cast_slice(core::slice::from_ref(op))),)*
                };
                let mut record = OpRecord { kind, ..Zeroable::zeroed() };
                record.body[..fields.len()].copy_from_slice(fields);
                record
            }

            /// The operation in a record, unless its kind is unknown.
            pub fn decode(record: &OpRecord) -> Option<Self> {
                let body = bytemuck::bytes_of(&record.body);
                record.unit().is_known().then_some(())?;
                match record.kind() {
                    $($kind if const { image::decodes(OpKind::$variant) } => {
                        Some(Self::$variant(*bytemuck::from_bytes(&body[..size_of::<$name>()])))
                    })*
                    _ => None,
                }
            }
        }
    };
}

operations! {
    /// Decodes one row of an embedding table for each token.
    Lookup = 1 {
        /// Page `i` is the stored row that row `i` of the step looks up.
        pub rows: PageSetId,
        /// The code of the table's weight type.
        pub type_code: u32,
        /// The destination.
        pub out: View,
        /// The epilogue: how the row combines with the destination.
        pub merge: Epilogue,
        /// Multiplies the row.
        pub scale: f32,
    }

    /// Normalises in place.
    Normalize = 2 {
        /// The values.
        pub values: View,
        /// The normalisation.
        pub norm: Norm,
    }

    /// Prepares the input of one or more [`MatMul`]s, normalising it on the way.
    Pack = 3 {
        /// The activations.
        pub input: View,
        /// The normalisation, or none.
        pub norm: Norm,
        /// The code of an activation format.
        pub format_code: u32,
        /// A whole buffer of packed rows.
        pub out: View,
    }

    /// GEMM or GEMV by a weight stored `[N, K]`.
    MatMul = 4 {
        /// What a [`Pack`] wrote.
        pub packed: View,
        /// The weight.
        pub weight: WeightId,
        /// The destination, N wide.
        pub out: View,
        /// The epilogue: how the result combines with the destination.
        pub merge: Epilogue,
        /// Multiplies the result.
        pub scale: f32,
    }

    /// Multiplies by a floating-point weight stored `[K, N]`.
    MatMulTransposed = 5 {
        /// The activations, K wide.
        pub input: View,
        /// The weight.
        pub weight: WeightId,
        /// The destination, N wide.
        pub out: View,
    }

    /// Combines one buffer into another, element by element.
    Combine = 6 {
        /// The source.
        pub input: View,
        /// The destination.
        pub out: View,
        /// The epilogue: how the source combines with the destination.
        pub merge: Epilogue,
        /// Multiplies the source.
        pub scale: f32,
    }

    /// Adds one row of weights in place.
    AddBias = 7 {
        /// The values.
        pub values: View,
        /// The row.
        pub bias: WeightId,
    }

    /// Applies a function in place.
    Activate = 8 {
        /// The values.
        pub values: View,
        /// The function.
        pub function: Function,
    }

    /// RMSNorm without a weight, in place.
    UnweightedNorm = 45 {
        /// The values.
        pub values: View,
        /// The width of the groups that are normalised, such as heads.
        pub group: u32,
        /// Added to the mean square.
        pub epsilon: f32,
    }

    /// Multiplies by a learned scalar, in place.
    Scale = 46 {
        /// The values.
        pub values: View,
        /// One row of one value.
        pub factor: WeightId,
    }

    /// Soft-capping, in place: `cap * tanh(x / cap)`.
    SoftCap = 47 {
        /// The values.
        pub values: View,
        /// The bound, above 0.
        pub cap: f32,
    }

    /// Computes the cosines, then the sines, of each token's position times a list of frequencies.
    RopeTable = 9 {
        /// The index of the first frequency among the program's constants.
        pub frequencies: u32,
        /// One row that divides the frequencies, or none.
        pub divisors: WeightId,
        /// Multiplies the cosines and sines.
        pub scale: f32,
        /// The destination, twice as wide as the list.
        pub out: View,
    }

    /// RoPE: rotates the first values of each head in place, as many as the table is wide.
    Rope = 10 {
        /// The heads.
        pub values: View,
        /// What a [`RopeTable`] wrote.
        pub table: View,
        /// Values in a head.
        pub head_dim: u32,
        /// 1 pairs neighbours; 0 pairs the first half with the second.
        pub interleaved: u32,
    }

    /// Attention temperature: multiplies each row in place by
    /// `1 + beta * ln(1 + floor(position / period))`.
    ScaleByPosition = 40 {
        /// The queries.
        pub values: View,
        /// The positions that share one factor.
        pub period: u32,
        /// Multiplies the logarithm.
        pub beta: f32,
    }

    /// Causal grouped-query attention (GQA): appends keys and values to the KV cache, then attends
    /// to it.
    #[doc(alias = "GQA")]
    Attention = 11 {
        /// The query heads.
        pub query: View,
        /// The key heads.
        pub key: View,
        /// The value heads.
        pub value: View,
        /// The destination, as wide as the queries.
        pub out: View,
        /// Two words for each query head, which carry the online softmax from one page to the next.
        pub softmax: View,
        /// One page for each block of positions. Their size states the [KV type](Self::kv_type).
        pub cache: PageSetId,
        /// Values in a head.
        pub head_dim: u32,
        /// The sliding window: positions that a query sees, its own included; 0 for all.
        pub window: u32,
        /// Multiplies the scores.
        pub scale: f32,
        /// Attention sinks: one row with a score for each query head, which joins its softmax but
        /// has no value; or none.
        pub sinks: WeightId,
    }

    /// Convolves each column causally, in place, carrying its last inputs from step to step.
    Convolve = 12 {
        /// The values.
        pub values: View,
        /// One row: the taps of the first column, oldest first, then those of the next.
        pub taps: WeightId,
        /// Each sequence's last inputs, oldest first.
        pub state: PageSetId,
    }

    /// A [`Convolve`] whose taps lie `dilation` positions apart.
    DilatedConvolve = 86 {
        /// The operands. The state is `dilation` histories, that of the next position first.
        pub convolve: Convolve,
        /// From 1 to [`MAX_DILATION`](Self::MAX_DILATION).
        pub dilation: u32,
    }

    /// A gate for each group of columns: `sigmoid(sign(s) * sqrt(|s|))`, where `s` is the group's
    /// scaled dot product, `query . key / sqrt(width)`.
    DotGate = 87 {
        /// The groups of queries.
        pub query: View,
        /// As wide.
        pub key: View,
        /// The destination, with a value for each group.
        pub out: View,
    }

    /// Copies the same columns of each of several equal groups, such as one part of each head.
    Extract = 30 {
        /// The groups.
        pub input: View,
        /// The destination: the parts, side by side.
        pub out: View,
        /// The number of groups.
        pub groups: u32,
        /// Where the part starts in its group.
        pub first: u32,
    }

    /// Multiplies each head by a matrix of its own.
    MatMulHeads = 31 {
        /// The heads.
        pub input: View,
        /// A stack with one matrix for each head.
        pub weight: WeightId,
        /// The destination's heads.
        pub out: View,
        /// 1 if the matrices are stored `[K, N]`; 0 for `[N, K]`.
        pub transposed: u32,
    }

    /// Multi-head latent attention (MLA): appends a latent to the KV cache, then attends to it
    /// causally. Each position's latent is the key of every head, and its start is their value.
    #[doc(alias = "MLA")]
    LatentAttention = 32 {
        /// The part of each query head that is multiplied by the latent's start.
        pub query: View,
        /// The part of each query head that is multiplied by the rest, with RoPE applied.
        pub rotary_query: View,
        /// The new latents.
        pub latent: View,
        /// The destination, as wide as `query`.
        pub out: View,
        /// Two words for each head, which carry the online softmax from one page to the next.
        pub softmax: View,
        /// One page for each block of positions.
        pub cache: PageSetId,
        /// Multiplies the scores.
        pub scale: f32,
    }

    /// The indexer of sparse attention: appends keys to a cache of its own, and picks each row's best
    /// entries by the sum over the heads of `weight * relu(query . key)`. Ties go to the lower entry.
    #[doc(alias = "DSA")]
    IndexTopK = 49 {
        /// The query heads.
        pub query: View,
        /// A weight for each head. If it has no columns, each is 1.
        pub head_weights: View,
        /// The one key head. Only the rows that complete an entry are read.
        pub key: View,
        /// The destination, k wide: the numbers of the entries, in ascending order.
        pub out: View,
        /// Two words for each of the k best so far, then room for whole panels of scores.
        pub candidates: View,
        /// One page for each block of positions, `[key_dim][entry]` in F16.
        pub cache: PageSetId,
        /// The [`Ratio`](super::Ratio) of the cache, which divides a block.
        pub ratio: u32,
    }

    /// Sparse attention: appends entries to a KV cache, then attends to some of those that are
    /// complete. Several in a row, each with a cache of its own, may share one softmax.
    SparseAttention = 50 {
        /// The query heads.
        pub query: View,
        /// For each KV head its key, then its value unless that is the start of the key. Only the
        /// rows that complete an entry are read.
        pub entry: View,
        /// What an [`IndexTopK`] wrote. If it has no columns, all entries or a window of them count.
        pub chosen: View,
        /// The destination, with a value for each query head.
        pub out: View,
        /// Two words for each query head, which carry the online softmax.
        pub softmax: View,
        /// One page for each block of positions, `[entry][width]` in F16.
        pub cache: PageSetId,
        /// The heads in an entry.
        pub kv_heads: u32,
        /// The [`Ratio`](super::Ratio) of the cache.
        pub ratio: u32,
        /// The consecutive entries that a chosen index stands for. An incomplete last group counts
        /// as chosen.
        pub group: u32,
        /// The sliding window, as in [`Attention`].
        pub window: u32,
        /// Multiplies the scores.
        pub scale: f32,
        /// Attention sinks, as in [`Attention`].
        pub sinks: WeightId,
        /// 1 goes on from the `out` and `softmax` that another has left.
        pub resumes: u16,
        /// 1 divides by the softmax's sum; 0 leaves that to another.
        pub finishes: u16,
    }

    /// Joins two values group by group, such as the two parts of each head.
    Concatenate = 51 {
        /// The start of each group.
        pub first: View,
        /// The rest of each group.
        pub second: View,
        /// The destination.
        pub out: View,
        /// The number of groups.
        pub groups: u32,
    }

    /// Gated DeltaNet. For each head and token, the state decays,
    /// `S *= exp(-exp(A_log) * softplus(dt))`, and is corrected, `S += beta * k (v - S^T k)^T`.
    /// The output is `S^T q`.
    GatedDeltaNet = 33 as DeltaRule {
        /// All query heads, as many key heads, then the value heads. Queries and keys are
        /// L2-normalised.
        pub input: View,
        /// Beta for each value head, before its sigmoid.
        pub strength: View,
        /// `dt` for each value head, before its softplus.
        pub time: View,
        /// The destination, as wide as the values.
        pub out: View,
        /// `A_log`: one row, with the decay rate of each value head.
        pub rates: WeightId,
        /// Each sequence's matrices, `[head][key][value]`.
        pub state: PageSetId,
        /// Values in a key head.
        pub key_dim: u32,
        /// 1 if `rates` holds `A_log`; 0 if it holds `-exp(A_log)`, as GGUF does.
        pub log_rates: u32,
        /// 1 if the key heads are tiled over the value heads; 0 if neighbours share one.
        pub in_turn: u32,
    }

    /// Mixes residual streams, each row by weights of its own: `out[j] = sum over i of
    /// weights[i][j] * input[i]`.
    MixStreams = 106 {
        /// The streams that are read, side by side.
        pub input: View,
        /// For each of those, a weight for each stream of `out`.
        pub weights: View,
        /// The destination's streams.
        pub out: View,
        /// Values in a stream.
        pub width: u32,
        /// The epilogue: how a sum combines with the destination.
        pub merge: Epilogue,
        /// Multiplies the sums.
        pub scale: f32,
    }

    /// Turns a projection of `n` residual streams into the weights of a manifold-constrained
    /// hyper-connection (mHC), in place. With `z = scale * value / rms(streams) + bias`, they are
    /// `sigmoid(z) + epsilon` to read the streams, `2 * sigmoid(z)` to write them, and an `n` by `n`
    /// matrix to mix them, which Sinkhorn's iterations make doubly stochastic.
    #[doc(alias = "mHC")]
    HyperGates = 107 {
        /// Those three parts, or only the first.
        pub values: View,
        /// The streams that were projected.
        pub streams: View,
        /// One row, with a scale for each part.
        pub scales: WeightId,
        /// One row, as wide as `values`.
        pub bias: WeightId,
        /// The number of streams.
        pub count: u32,
        /// Sinkhorn's iterations.
        pub iterations: u32,
        /// Keeps weights and divisors from zero.
        pub epsilon: f32,
        /// Added to the mean square of the streams.
        pub norm_epsilon: f32,
    }

    /// Pools each group of `ratio` positions into one entry of a compressed KV cache: each column is
    /// a mean, weighted by the softmax of its gates over the group. A row gets the entry of its
    /// group so far, so only the group's last row has the finished one.
    Compress = 108 {
        /// As wide as `out`, or twice that if groups overlap. An entry then also pools the group
        /// before its own, of whose rows it takes the first half.
        pub values: View,
        /// A gate for each value. Without a `position_bias` they are ignored, and the mean is plain.
        pub gates: View,
        /// The destination.
        pub out: View,
        /// One row: what is added to the gates at a group's first position, then at its second; or
        /// none.
        pub position_bias: WeightId,
        /// Each sequence's online softmax of the unfinished entries.
        pub state: PageSetId,
        /// Positions in a group.
        pub ratio: u32,
    }

    /// A [`RopeTable`] for the first position of each token's group.
    GroupRopeTable = 109 {
        /// The operands.
        pub table: RopeTable,
        /// Positions in a group.
        pub ratio: u32,
    }

    /// A [`Rope`] of the last values of each head.
    RopeTail = 110 {
        /// The operands.
        pub rope: Rope,
    }

    /// Clamps in place. A value that is not finite becomes a NaN.
    Clamp = 111 {
        /// The values.
        pub values: View,
        /// The lower bound.
        pub min: f32,
        /// The upper bound.
        pub max: f32,
    }

    /// Copies the rows that want a result.
    Select = 13 {
        /// A buffer of step rows.
        pub input: View,
        /// A buffer of output rows.
        pub out: View,
    }

    /// All-gather or all-reduce: gives every chip the whole of a value of which each has a shard.
    Exchange = 20 {
        /// The whole, with this chip's shard in place.
        pub values: View,
        /// The collective: all-gather or all-reduce.
        pub fold: CollectiveOp,
        /// The width of each chip's shard.
        pub widths: [u32; MAX_CHIPS],
    }

    /// Top-k routing: picks each row's experts, and groups the choices by expert.
    Route = 64 {
        /// One for each expert.
        pub logits: View,
        /// One row that is added to the scores when they are ranked, or none.
        pub choice_bias: WeightId,
        /// The rule.
        pub routing: Routing,
        /// The destination: each row's [`Choice`](super::Choice)s.
        pub out: View,
    }

    /// Cache-aware routing: a [`Route`] in which experts that the sequence's model of the expert
    /// cache holds replace missing ones. Step rows advance that model; prefetch rows only read it.
    CacheAwareRoute = 80 {
        /// The operands and the rule. Groups and the weights' divisor are those of plain top-k.
        pub route: Route,
        /// Each sequence's [`ModelledExpert`](super::ModelledExpert)s.
        pub state: PageSetId,
        /// A replacement must lose less than this, in units of the mean score of the row's top-k.
        pub strength: f32,
        /// The most experts that the model holds.
        pub capacity: u32,
    }

    /// Hash routing: a [`Route`] in which a table gives each token's experts. The logits only weigh
    /// them.
    HashRoute = 112 {
        /// The operands and the rule, without a bias. Groups are ignored.
        pub route: Route,
        /// Page `i` lists the experts of row `i` of the step, in integers of 32 or 64 bits.
        pub experts: PageSetId,
    }

    /// Multiplies the weight of each choice by its expert's learned scale, in place.
    ScaleRoutes = 48 {
        /// What a [`Route`] wrote.
        pub routes: View,
        /// One row, with a scale for each expert.
        pub scales: WeightId,
    }

    /// Tells the host which experts have rows. The device uses no others before it next does so.
    Announce = 65 {
        /// The experts.
        pub segments: Segments,
        /// The layer's first stack, whose first page names the layer.
        pub stack: WeightId,
    }

    /// As [`Pack`], into the choice slot of each of a row's choices.
    Dispatch = 66 {
        /// The choice slots to fill.
        pub segments: Segments,
        /// The activations.
        pub input: View,
        /// The normalisation, or none.
        pub norm: Norm,
        /// The code of an activation format.
        pub format_code: u32,
        /// Packed choice slots.
        pub out: View,
    }

    /// Grouped GEMM: multiplies each segment by its expert's matrix, stored `[N, K]`.
    ExpertMatMul = 67 {
        /// The segments. The matrix of an empty one is not read.
        pub segments: Segments,
        /// What a [`Dispatch`] or an [`ExpertGate`] wrote.
        pub packed: View,
        /// The matrices.
        pub stack: WeightId,
        /// Choice slots, N wide. Those of other experts become zero, so the results of several runs
        /// of experts add up without rounding.
        pub out: View,
    }

    /// As [`ExpertMatMul`], for floating-point matrices stored `[K, N]`. With two destinations it
    /// is a fused gate and up projection, and leaves `function(gate) * up` in `out`.
    ExpertMatMulKn = 41 {
        /// The segments. The matrix of an empty one is not read.
        pub segments: Segments,
        /// Choice slots, K wide and not packed.
        pub input: View,
        /// The matrices.
        pub stack: WeightId,
        /// Choice slots for the first columns. Those of other experts become zero.
        pub out: View,
        /// Choice slots for the second half of the columns, or `out` again if that takes them all.
        pub up: View,
        /// The gate's activation: SiLU or GELU.
        pub function: Function,
    }

    /// Adds its expert's row to each choice slot of a segment, in place.
    ExpertBias = 68 {
        /// The segments.
        pub segments: Segments,
        /// The choice slots.
        pub values: View,
        /// One row for each expert.
        pub stack: WeightId,
    }

    /// Multiplies each choice slot of a segment by its expert's global scale, in place.
    ExpertScale = 81 {
        /// The segments.
        pub segments: Segments,
        /// The choice slots.
        pub values: View,
        /// The index among the program's constants of the scale of the layer's first expert. Those
        /// of the others follow it.
        pub scales: u32,
    }

    /// Gates each choice slot, and packs the result.
    ExpertGate = 69 {
        /// The segments.
        pub segments: Segments,
        /// Choice slots.
        pub gate: View,
        /// Choice slots. If this is `gate`, their values are interleaved there, the gate's first.
        pub up: View,
        /// The function of the two.
        pub gating: Gating,
        /// The code of an activation format.
        pub format_code: u32,
        /// Packed choice slots.
        pub out: View,
    }

    /// Sums each row's choice slots by their weights, in the order of their experts.
    Mix = 70 {
        /// What a [`Route`] wrote.
        pub routes: View,
        /// The choice slots.
        pub parts: View,
        /// The destination.
        pub out: View,
        /// The epilogue: how the sum combines with the destination.
        pub merge: Epilogue,
        /// Multiplies the sum.
        pub scale: f32,
    }

    /// Copies each row into the choice slot of each of its choices.
    Scatter = 71 {
        /// What a [`Route`] wrote.
        pub routes: View,
        /// The rows.
        pub input: View,
        /// 1 multiplies each copy by its choice's weight.
        pub weighted: u32,
        /// The choice slots.
        pub out: View,
    }

    /// Multiplies each segment by its expert's floating-point matrix, stored `[K, N]`. With the
    /// matrices of an [`ExpertMatMul`], it turns the gradient of that one's output into its
    /// input's.
    ExpertMatMulTransposed = 72 {
        /// The segments.
        pub segments: Segments,
        /// Choice slots, K wide.
        pub input: View,
        /// The matrices, in pages of a multiple of [`TERM_GROUP`](super::TERM_GROUP) rows.
        pub stack: WeightId,
        /// Choice slots, N wide.
        pub out: View,
        /// 1 adds to what they hold.
        pub accumulate: u32,
    }

    /// Writes the gradient of each matrix of an [`ExpertMatMul`]: zeros for an empty segment.
    ExpertWeightGradient = 73 {
        /// The segments.
        pub segments: Segments,
        /// Choice slots: the gradient of the GEMM's output.
        pub gradient: View,
        /// Choice slots: the GEMM's input.
        pub input: View,
        /// The destination, in F32. The device writes its pages.
        pub stack: WeightId,
    }

    /// The gradient of `silu(gate) * up`, in place.
    GateGradient = 74 {
        /// What a [`Route`] wrote.
        pub routes: View,
        /// Choice slots, which become their own gradient.
        pub gate: View,
        /// The same.
        pub up: View,
        /// Choice slots with the gradient of the result. They become the result times its choice's
        /// weight.
        pub gradient: View,
    }

    /// The gradient of a [`Route`]'s logits, through a [`Mix`].
    RouteGradient = 75 {
        /// The logits.
        pub logits: View,
        /// The rule.
        pub routing: Routing,
        /// What the `Route` wrote.
        pub routes: View,
        /// The choice slots that were mixed.
        pub parts: View,
        /// The gradient of their sum.
        pub gradient: View,
        /// The destination.
        pub out: View,
    }

    /// The SGD step: `weights -= learning_rate * gradient`, for floating-point weights. The device
    /// writes their pages.
    SgdStep = 76 as Descend {
        /// One value for each row. The first row's is the learning rate.
        pub rate: View,
        /// The weights.
        pub stack: WeightId,
        /// Of the same shape and pages, in F32.
        pub gradient: WeightId,
    }

    /// Cache maintenance on a board that is not coherent: cleans a buffer that the host will read,
    /// or invalidates one that it has written.
    CacheSync = 77 as Share {
        /// The buffer.
        pub values: View,
        /// 1 for what the device has written, 0 for what the host has.
        pub to_host: u32,
    }
}

impl Op {
    /// The operands and the rule of a router of any kind.
    pub const fn route(&self) -> Option<&Route> {
        match self {
            Self::Route(route)
            | Self::CacheAwareRoute(CacheAwareRoute { route, .. })
            | Self::HashRoute(HashRoute { route, .. }) => Some(route),
            _ => None,
        }
    }
}

impl CacheAwareRoute {
    /// A row keeps this many of its best experts, cached or not.
    pub const KEPT: usize = 2;
}

impl SoftCap {
    /// The most columns that a core caps at a time. A row of logits need not fit its scratch.
    pub const TILE_COLUMNS: usize = 1024;
}

impl Exchange {
    /// The most columns that a core moves at a time.
    pub const TILE_COLUMNS: usize = 1024;

    /// The width of the widest shard.
    pub fn widest(&self) -> u32 {
        self.widths.into_iter().fold(0, u32::max)
    }
}
