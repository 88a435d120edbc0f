//! The sampling that a model's publisher advises.

use forebay_models::sampling_advice;

use super::model::Model;
use crate::error::Error;
use crate::sampler::Sampling;

impl Model {
    /// `otherwise`, with each setting that the checkpoint states in its place: those of
    /// `generation_config.json`, or of a GGUF's `general.sampling.*`. A checkpoint that states none
    /// changes nothing. A value without a meaning is an error that names the file and the key.
    ///
    /// ```no_run
    /// let model = forebay::Model::open("path/to/model")?;
    /// let sampling = model.publisher_sampling(forebay::Sampling::default())?.seed(1);
    /// # Ok::<(), forebay::Error>(())
    /// ```
    pub fn publisher_sampling(&self, otherwise: Sampling) -> Result<Sampling, Error> {
        let advice = sampling_advice(self.checkpoint())?;
        Ok(Sampling {
            temperature: advice.temperature.unwrap_or(otherwise.temperature),
            top_k: advice.top_k.unwrap_or(otherwise.top_k),
            top_p: advice.top_p.unwrap_or(otherwise.top_p),
            min_p: advice.min_p.unwrap_or(otherwise.min_p),
            repetition_penalty: advice.repetition_penalty.unwrap_or(otherwise.repetition_penalty),
            repetition_window: advice.repetition_window.unwrap_or(otherwise.repetition_window),
            presence_penalty: advice.presence_penalty.unwrap_or(otherwise.presence_penalty),
            frequency_penalty: advice.frequency_penalty.unwrap_or(otherwise.frequency_penalty),
            ..otherwise
        })
    }
}
