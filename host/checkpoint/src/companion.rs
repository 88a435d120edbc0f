//! Tells a model's GGUF from the companions that are published beside it: vision projectors,
//! importance matrices, and MTP or other draft heads. It goes by names, which is all that a
//! repository's listing has.

/// Words for a draft head. A whole model that includes its head may have one in its name too.
const DRAFT_WORDS: [&str; 5] = ["MTP", "EAGLE3", "DFLASH", "DSPARK", "DRAFT"];

/// What a file's name says that it is, from the likeliest model to the least likely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Model,
    /// `NAME-MTP-Q8_0`, as both heads and whole models are called.
    ModelOrHead,
    /// `mtp-NAME`, `NAME-MTP` or `MTP/NAME`: a head, unless there is no likelier model.
    Head,
    /// A projector or an importance matrix.
    NoModel,
}

impl Role {
    /// `stem` is a relative path without `.gguf` and without the number of a part.
    pub fn of(stem: &str) -> Self {
        let stem = stem.to_ascii_uppercase();
        let (folder, base) = stem.rsplit_once('/').unwrap_or(("", &stem));
        let words: Vec<_> = base.split(|c: char| !c.is_alphanumeric()).collect();
        // `NAME-Q4_K_M-imatrix` is a model that was quantized with one.
        let is_matrix = base.starts_with("IMATRIX")
            || (words.contains(&"IMATRIX") && !words.iter().any(|word| is_quant_type(word)));
        let mut edges = folder.split('/').chain([words[0], words[words.len() - 1]]);
        if is_matrix
            || base.contains("MMPROJ")
            || folder == "MMPROJ"
            || words.contains(&"PROJECTOR")
        {
            Self::NoModel
        } else if edges.any(|word| DRAFT_WORDS.contains(&word)) {
            Self::Head
        } else if words.iter().any(|word| DRAFT_WORDS.contains(word)) {
            Self::ModelOrHead
        } else {
            Self::Model
        }
    }
}

/// Whether a word in capitals starts the name of a quantized type, as `Q4`, `IQ2` and `MXFP4` do.
pub(crate) fn is_quant_type(word: &str) -> bool {
    let bits = ["Q", "IQ", "TQ", "MXFP", "NVFP"].iter().find_map(|kind| word.strip_prefix(kind));
    bits.is_some_and(|bits| bits.starts_with(|c: char| c.is_ascii_digit()))
}
