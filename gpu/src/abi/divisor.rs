//! Division by a number that is fixed for a launch, as a multiplication.

params! {
    /// A divisor from 1 to 2^31, for dividends below 2^31.
    pub struct Divisor {
        value: u32,
        magic: u32,
        shift: u32,
    }
}

impl Divisor {
    /// Prepares `value`. Zero counts as one: it stands for a dimension that nothing will index.
    pub const fn new(value: u32) -> Self {
        let value = if value == 0 { 1 } else { value };
        let shift = value.next_power_of_two().trailing_zeros();
        let magic = ((((1u64 << shift) - value as u64) << 32) / value as u64 + 1) as u32;
        Self { value, magic, shift }
    }

    #[inline(always)]
    pub const fn get(self) -> u32 {
        self.value
    }

    #[inline(always)]
    pub const fn quotient(self, n: u32) -> u32 {
        (((n as u64 * self.magic as u64) >> 32) as u32 + n) >> self.shift
    }

    /// The quotient, rounded up.
    #[inline(always)]
    pub const fn quotient_up(self, n: u32) -> u32 {
        let (quotient, remainder) = self.split(n);
        quotient + (remainder > 0) as u32
    }

    /// The quotient and the remainder.
    #[inline(always)]
    pub const fn split(self, n: u32) -> (u32, u32) {
        let quotient = self.quotient(n);
        (quotient, n - quotient * self.value)
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn agrees_with_division_around_every_edge() {
        let top = i32::MAX as u32;
        for d in (1..3000).chain([65_535, 65_536, 65_537, 1 << 30, top, top + 1]) {
            let last = top / d * d;
            for n in [0, 1, d - 1, d.min(top), last.saturating_sub(1), last, top, 123_456_789] {
                assert_eq!(Divisor::new(d).split(n), (n / d, n % d), "{n} / {d}");
            }
        }
    }
}
