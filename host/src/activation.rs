//! The gate functions of a gated MLP.

/// How a [`DualGemm`](crate::DualGemm) combines its gate `G` and its up projection `U`.
///
/// A limit and biases are separate options of the call, and go with any activation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// SwiGLU, which most models use: `G * sigmoid(G) * U`.
    #[default]
    Silu,
    /// GeGLU with the tanh approximation, as in Gemma: `G/2 * (1 + tanh(sqrt(2/π) * (G + 0.044715 G³))) * U`.
    GeluTanh,
    /// The gate of gpt-oss: `G * sigmoid(1.702 G) * (U + 1)`. That model also has biases and a limit of 7.
    GptOss,
}

impl Activation {
    /// The `[a, b, c]` that write this activation as `G * sigmoid(a G + b G³) * (U + c)`, which is the one form
    /// that the kernels compute.
    pub(crate) const fn coefficients(self) -> [f32; 3] {
        match self {
            Self::Silu => [1.0, 0.0, 0.0],
            // (1 + tanh(x)) / 2 is sigmoid(2 x), so a is 2 sqrt(2/π), and b is 0.044715 a.
            Self::GeluTanh => [1.595_769_2, 0.071_354_814, 0.0],
            Self::GptOss => [1.702, 0.0, 1.0],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::{DualGemm, Invalid, Pick};

    #[test]
    fn the_coefficients_give_what_the_reference_does() -> Result<(), Invalid> {
        let gates: Vec<f32> = (-16..=16).map(|step| step as f32 / 4.0).collect();
        let (one, up) = (vec![1.0], vec![3.0; gates.len()]);
        for activation in [Activation::Silu, Activation::GeluTanh, Activation::GptOss] {
            let [a, b, c] = activation.coefficients().map(f64::from);
            let problem = DualGemm::new(&one, &gates, &up, [1, gates.len(), 1]).activation(activation);
            for (index, expected) in problem.evaluate(Pick::All, Pick::All)?.values() {
                let gate = f64::from(gates[index]);
                let found = gate / (1.0 + (-a * gate - b * gate.powi(3)).exp()) * (3.0 + c);
                assert!((found - expected).abs() <= 1e-6 * expected.abs(), "{activation:?} at {gate}");
            }
        }
        Ok(())
    }
}
