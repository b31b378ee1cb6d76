//! The table of the small kernels of a decoder layer. They take their element types at run time.

use super::*;

kernels! {
    /// RMSNorm, with an optional residual add.
    plain RMS_NORM(norm::Params) => crate::layer::norm::run, {
        layer_rms_norm for All = Resources::threads(norm::MAX_THREADS).ctas_per_sm(2).shared_bytes(norm::SHARED_BYTES);
    }

    /// The norm and rotation of Q and K heads, and the append of K and V to the caches.
    plain ROPE_APPEND(rope::Params) => crate::layer::rope::run, {
        layer_rope_append for All = Resources::threads(rope::THREADS).ctas_per_sm(6).shared_bytes(rope::SHARED_BYTES);
    }

    /// Quantises to FP8.
    plain QUANTIZE_FP8(quantize::Params) => crate::layer::quantize::run, {
        layer_quantize_fp8 for All =
            Resources::threads(quantize::MAX_THREADS).ctas_per_sm(2).shared_bytes(quantize::SHARED_BYTES);
    }

    /// The embedding lookup.
    plain EMBEDDING(lookup::EmbeddingParams) => crate::layer::embedding::run, {
        layer_embedding for All = Resources::threads(lookup::THREADS);
    }

    /// Moves positions, key lengths and slots on by one token.
    plain ADVANCE(lookup::AdvanceParams) => crate::layer::advance::run, {
        layer_advance for All = Resources::threads(lookup::THREADS);
    }

    /// Chooses each token's experts, and their weights.
    plain ROUTE(routing::RouteParams) => crate::layer::routing::top_k::run, {
        layer_experts_route for All = Resources::threads(routing::THREADS).ctas_per_sm(8);
    }

    /// Sorts those choices by expert.
    plain SORT_BY_EXPERT(routing::SortParams) => crate::layer::routing::sort::run, {
        layer_experts_sort for All = Resources::threads(32 * routing::SORT_WARPS).shared_bytes(routing::SORT_SHARED_BYTES);
    }

    /// Adds up each token's experts by their weights.
    plain COMBINE_EXPERTS(routing::CombineParams) => crate::layer::routing::combine::run, {
        layer_experts_combine for All = Resources::threads(routing::THREADS).ctas_per_sm(6);
    }

    /// Finds the largest logit of each tile of the vocabulary.
    plain SAMPLE_MAXIMA(sampling::Params) => crate::layer::sampling::find_maxima, {
        layer_sample_maxima for All = Resources::threads(sampling::MAXIMA_THREADS).ctas_per_sm(6);
    }

    /// Chooses each row's token, starting from those maxima.
    plain SAMPLE_CHOOSE(sampling::Params) => crate::layer::sampling::choose, {
        layer_sample_choose for All = Resources::threads(sampling::MAX_TILES).shared_bytes(sampling::SHARED_BYTES);
    }
}
