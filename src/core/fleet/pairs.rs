//! Whether a decode pool's prefill workers fit it. `serve` and `check --live` share this.

use std::collections::BTreeSet;

use super::{BackendInfo, FleetView};
use crate::core::drift::join;
use crate::core::engine::EngineFamily;

impl FleetView {
    /// Says why prompts cannot be handed over to this pool's workers, as far as those that are up show.
    pub fn pair_misfit(&self, pool: &str) -> Option<String> {
        let side = &self.config().prefill_side(pool)?.pool;
        let infos = |pool| {
            let up = self.backends_in(pool).filter(|backend| backend.status.is_up);
            Vec::from_iter(up.filter_map(|backend| backend.info.as_deref()))
        };
        let (decode, prefill) = (infos(pool), infos(side));
        let mut misfits = BTreeSet::new();
        for (name, workers) in [(pool, &decode), (&**side, &prefill)] {
            let others =
                workers.iter().map(|info| info.running.family).filter(|it| *it != EngineFamily::Vllm);
            misfits.extend(
                others.map(|family| format!("pool `{name}` runs {family}, and only vLLM can be paired")),
            );
        }
        if !misfits.is_empty() || prefill.is_empty() {
            return join(misfits.into_iter());
        }
        let models = |workers: &[&BackendInfo]| {
            BTreeSet::from_iter(
                workers.iter().flat_map(|info| info.model_names()).map(|name| name.to_string()),
            )
        };
        for model in models(&decode).difference(&models(&prefill)) {
            misfits.insert(format!(
                "it has no prefill worker with the model `{model}`: load that in pool `{side}`"
            ));
        }
        let context =
            |workers: &[&BackendInfo]| workers.iter().filter_map(|info| info.settings().context).min();
        if let Some((own, other)) = context(&decode).zip(context(&prefill)).filter(|(own, other)| other < own)
        {
            misfits.insert(format!(
                "it takes prompts of {own} tokens, and pool `{side}` refuses those over {other}: give both one --max-model-len"
            ));
        }
        let block_sizes = |workers: &[&BackendInfo]| {
            BTreeSet::from_iter(workers.iter().filter_map(|info| info.block_size()))
        };
        // NIXL can fill a larger block from smaller ones, but cannot split one.
        for (own, other) in block_sizes(&decode)
            .iter()
            .flat_map(|own| block_sizes(&prefill).into_iter().map(move |it| (*own, it)))
        {
            if !own.is_multiple_of(other) {
                misfits.insert(format!("it has blocks of {own} tokens, and pool `{side}` blocks of {other}: give both one --block-size"));
            }
        }
        join(misfits.into_iter())
    }
}
