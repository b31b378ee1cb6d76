//! The order in which CTAs take query tiles. A *unit* is one split of one sequence for one head, and has `tiles`
//! query tiles.
//!
//! Under a causal mask later tiles see more keys, yet persistent CTAs should end together without a counter in memory.
//! So their order starts *folded*: in one wave each CTA takes a long tile of one unit, and in the next the matching
//! short tile of another. The last few waves run longest first, and go through the CTAs in alternating directions.

use crate::abi::Divisor;

params! {
    /// Sections of `width` units each, one after another. A section runs tile by tile from `top` down.
    pub struct Run {
        /// The number of its first tile among those that are not folded.
        start: u32,
        first_unit: u32,
        top: u32,
        width: Divisor,
        section: Divisor,
    }

    pub struct Order {
        units: u32,
        tiles: Divisor,
        folded_waves: u32,
        /// Tiles that are not folded.
        count: u32,
        pub runs: [Run; 3],
        padding: u32,
    }
}

impl Run {
    const UNUSED: Self = Self::new(u32::MAX, 0, 0, 0, 0);

    const fn new(start: u32, first_unit: u32, width: u32, top: u32, tiles: u32) -> Self {
        Self { start, first_unit, top, width: Divisor::new(width), section: Divisor::new(width * tiles) }
    }
}

impl Order {
    /// Sections of `width` units, whose keys should fit L2 together. `units * tiles` is below 2^31.
    pub fn in_sections(units: u32, tiles: u32, width: u32) -> Self {
        let width = width.clamp(1, units);
        let whole = units / width * width;
        let runs = [
            Run::new(0, 0, width, tiles - 1, tiles),
            Run::new(whole * tiles, whole, units - whole, tiles - 1, tiles),
            Run::UNUSED,
        ];
        Self { units, tiles: Divisor::new(tiles), folded_waves: 0, count: units * tiles, runs, padding: 0 }
    }

    /// The order for `ctas` persistent CTAs, folded but for the last two to four waves.
    pub fn folded(units: u32, tiles: u32, ctas: u32) -> Self {
        let laps = (units / 2 * tiles / ctas).saturating_sub(1);
        // Folding has used up `done` units at each end, and `extra` tiles of the next one at each end.
        let (done, extra) = (laps * ctas / tiles, laps * ctas % tiles);
        let edges = [tiles, extra.max(tiles - extra), extra.min(tiles - extra), 0];
        let (mut runs, mut count) = ([Run::UNUSED; 3], 0);
        for (run, edge) in runs.iter_mut().zip(edges.windows(2)) {
            let (top, height) = (edge[0].saturating_sub(1), edge[0] - edge[1]);
            let (first, end) = (done + (top >= tiles - extra) as u32, units - done - (top < extra) as u32);
            *run = Run::new(count, first, end - first, top, height);
            count += (end - first) * height;
        }
        Self { units, tiles: Divisor::new(tiles), folded_waves: 2 * laps, count, runs, padding: 0 }
    }

    /// Whether each unit has one tile, so that the first wave's CTA `index` takes unit `index`.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.tiles.get() == 1
    }

    /// The unit and the tile that CTA `index` of `ctas` takes in wave `wave`, if any are left.
    /// `run` fetches one of `runs`.
    #[inline(always)]
    pub fn place(
        &self,
        wave: u32,
        index: u32,
        ctas: u32,
        run: impl FnOnce(usize) -> Run,
    ) -> Option<(u32, u32)> {
        if wave < self.folded_waves {
            let (unit, tile) = self.tiles.split(wave / 2 * ctas + index);
            return Some(if wave.is_multiple_of(2) {
                (unit, self.tiles.get() - 1 - tile)
            } else {
                (self.units - 1 - unit, tile)
            });
        }
        let number =
            (wave - self.folded_waves) * ctas + if wave.is_multiple_of(2) { index } else { ctas - 1 - index };
        if number < self.count { Some(self.unfolded(number, run)) } else { None }
    }

    /// The unit and the tile at `number` among those that are not folded.
    #[inline(always)]
    pub fn unfolded(&self, number: u32, run: impl FnOnce(usize) -> Run) -> (u32, u32) {
        let run = run(if number >= self.runs[2].start { 2 } else { (number >= self.runs[1].start) as usize });
        let (section, within) = run.section.split(number - run.start);
        let (down, across) = run.width.split(within);
        (run.first_unit + section * run.width.get() + across, run.top - down)
    }
}

#[cfg(test)]
mod tests {
    use super::Order;

    /// Each CTA's total length under a causal mask, after checking that every tile is taken once.
    fn loads<const CTAS: usize>(order: Order, units: u32, tiles: u32) -> [u32; CTAS] {
        let mut taken = [0u8; 8192];
        let loads = core::array::from_fn(|index| {
            let places =
                (0..).map_while(|wave| order.place(wave, index as u32, CTAS as u32, |run| order.runs[run]));
            places
                .inspect(|&(unit, tile)| taken[(unit * tiles + tile) as usize] += 1)
                .map(|(_, tile)| tile + 1)
                .sum()
        });
        assert!(
            taken.iter().enumerate().all(|(i, &times)| times == u8::from(i < (units * tiles) as usize)),
            "{order:?}"
        );
        loads
    }

    #[test]
    fn every_tile_is_taken_once() {
        for (units, tiles) in (1..20).flat_map(|units| (1..20).map(move |tiles| (units, tiles))) {
            loads::<1>(Order::folded(units, tiles, 1), units, tiles);
            loads::<7>(Order::folded(units, tiles, 7), units, tiles);
            loads::<5>(Order::in_sections(units, tiles, 3), units, tiles);
        }
    }

    #[test]
    fn causal_ctas_end_together() {
        for (units, tiles) in [(256, 8), (128, 32), (16, 128), (32, 32), (56, 47)] {
            let loads = loads::<132>(Order::folded(units, tiles, 132), units, tiles);
            let (longest, mean) =
                (*loads.iter().max().unwrap() as f32, loads.iter().sum::<u32>() as f32 / 132.0);
            assert!(longest < 1.035 * mean, "{units} x {tiles}: {longest} against {mean}");
        }
    }
}
