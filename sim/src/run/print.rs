//! `vprintf`: C's `printf`, with its arguments packed in memory.

use super::cluster::Cluster;
use super::finding::{At, Checked};
use crate::Fault;
use crate::lanes::lanes;
use crate::program::Space;

/// What stands between `%` and a conversion's letter.
struct Specification<'a> {
    flags: &'a str,
    width: usize,
    precision: Option<usize>,
    long: bool,
}

impl<'a> Specification<'a> {
    fn parse(text: &'a str) -> Self {
        let numbers = text.trim_start_matches(['-', '+', ' ', '#', '0']);
        let sizes = numbers.trim_end_matches(['h', 'l', 'z']);
        let (width, precision) = sizes.split_once('.').map_or((sizes, None), |(w, p)| (w, Some(p)));
        let number = |digits: &str| digits.parse::<u8>().map_or(0, usize::from);
        let flags = &text[..text.len() - numbers.len()];
        Self {
            flags,
            width: number(width),
            precision: precision.map(number),
            long: text.ends_with(['l', 'z']),
        }
    }

    fn pad(&self, text: &str) -> String {
        let width = self.width;
        if self.flags.contains('-') {
            format!("{text:<width$}")
        } else if self.flags.contains('0') {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['-', '+'])));
            format!("{sign}{digits:0>0$}", width.saturating_sub(sign.len()))
        } else {
            format!("{text:>width$}")
        }
    }

    fn signed(&self, text: String) -> String {
        if self.flags.contains('+') && !text.starts_with('-') { format!("+{text}") } else { text }
    }

    fn float(&self, letter: char, value: f64) -> String {
        let precision = self.precision.unwrap_or(6);
        let scientific = |digits: usize| {
            let text = format!("{value:.digits$e}");
            let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
            (mantissa.to_owned(), exponent.parse::<i32>().unwrap_or(0))
        };
        let trimmed = |text: &str| {
            if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }
                .to_owned()
        };
        self.signed(match (letter, scientific(precision.max(1) - 1)) {
            _ if !value.is_finite() => value.to_string().to_lowercase(),
            ('f', _) => format!("{value:.precision$}"),
            ('e', _) => format!("{}e{:+03}", scientific(precision).0, scientific(precision).1),
            (_, (_, exponent)) if (-4..precision.max(1) as i32).contains(&exponent) => {
                trimmed(&format!("{value:.0$}", (precision.max(1) as i32 - 1 - exponent) as usize))
            }
            (_, (mantissa, exponent)) => format!("{}e{exponent:+03}", trimmed(&mantissa)),
        })
    }
}

impl Cluster<'_> {
    pub fn print(&mut self, at: At, [format, arguments, result]: [u64; 3]) -> Checked {
        for at in lanes(at.mask).map(|lane| at.lane(lane)) {
            let (format, arguments) =
                (self.read_integer(at, format, 8)?, self.read_integer(at, arguments, 8)?);
            let format = self.read_string(at, format)?;
            let (text, count) = self.format(at, &format, arguments)?;
            self.write(at, Space::Generic, result, &count.to_le_bytes(), &[0; 4])?;
            self.tally.printed.push((self.index, text));
        }
        Ok(())
    }

    /// The text, and the number of arguments that it took.
    fn format(&mut self, at: At, mut rest: &str, mut next: u64) -> Checked<(String, u32)> {
        let (mut text, mut count) = (String::new(), 0);
        while let Some((before, after)) = rest.split_once('%') {
            let unknown =
                || at.fault(Fault::InvalidOperand, format!("the simulator cannot print `%{after}`"));
            let end = after.find(|c: char| !"-+ #.0123456789hlz".contains(c)).ok_or_else(unknown)?;
            let (specification, letter) =
                (Specification::parse(&after[..end]), char::from(after.as_bytes()[end]));
            text += before;
            let size = match letter {
                '%' => 0,
                'd' | 'i' | 'u' | 'x' | 'X' | 'c' if !specification.long => 4,
                'd' | 'i' | 'u' | 'x' | 'X' | 'f' | 'e' | 'g' | 'p' | 's' => 8,
                _ => return Err(unknown()),
            };
            let mut bits = 0;
            if size > 0 {
                let address = next.wrapping_add(size - 1) & !(size - 1);
                (bits, next, count) =
                    (self.read_integer(at, address, size as usize)?, address + size, count + 1);
            }
            text += &specification.pad(&match letter {
                '%' => "%".into(),
                'd' | 'i' => {
                    specification.signed(if size == 4 { bits as i32 as i64 } else { bits as i64 }.to_string())
                }
                'u' => bits.to_string(),
                'x' if !specification.flags.contains('#') || bits == 0 => format!("{bits:x}"),
                'x' | 'p' => format!("{bits:#x}"),
                'X' => format!("{bits:X}"),
                'c' => char::from(bits as u8).into(),
                's' => self.read_string(at, bits)?,
                _ => specification.float(letter, f64::from_bits(bits)),
            });
            rest = &after[end + 1..];
        }
        Ok((text + rest, count))
    }

    /// An unwritten value prints as its poison: printing is how one finds such things.
    fn read_integer(&mut self, at: At, address: u64, size: usize) -> Checked<u64> {
        let mut bytes = [0; 8];
        self.read(at, Space::Generic, address, &mut bytes[..size], &mut [0; 8][..size])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn read_string(&mut self, at: At, address: u64) -> Checked<String> {
        let mut bytes = Vec::new();
        while let byte @ 1.. = self.read_integer(at, address.wrapping_add(bytes.len() as u64), 1)? {
            bytes.push(byte as u8);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}
