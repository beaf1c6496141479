//! Taking samples in turns, and printing them.

use std::{
    fmt::{self, Display},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::wait;

const FEWEST_ROUNDS: usize = 3;

#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let position = share * (sorted.len() - 1) as f64;
        let (below, above) = (sorted[position as usize], sorted[position.ceil() as usize]);
        below + (above - below) * position.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Whether `value` lies between the quartiles.
    pub fn spans(&self, value: f64) -> bool {
        (self.quantile(0.25)..=self.quantile(0.75)).contains(&value)
    }

    /// Combines each sample with the other's from the same round.
    pub fn paired(&self, other: &Self, combine: fn(f64, f64) -> f64) -> Self {
        Self(
            (self.0.iter().zip(&other.0))
                .map(|(a, b)| combine(*a, *b))
                .collect(),
        )
    }
}

impl Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(1);
        let [median, low, high] = [0.5, 0.25, 0.75].map(|share| self.quantile(share));
        write!(f, "{median:.digits$} [{low:.digits$}, {high:.digits$}]")
    }
}

/// Measures each variant once per round, until the time is used up. Every round starts one variant
/// later, so that none always follows the same other. A measurement gives `M` figures.
pub fn interleave<V: Copy, const N: usize, const M: usize>(
    seconds: u64,
    variants: [V; N],
    mut measure: impl FnMut(V) -> Result<[f64; M]>,
) -> Result<[[Samples; M]; N]> {
    let end = Instant::now() + Duration::from_secs(seconds);
    let mut all = variants.map(|_| [(); M].map(|()| Samples::default()));
    let mut rounds = 0;
    while rounds < FEWEST_ROUNDS || Instant::now() < end {
        for index in (0..N).map(|turn| (turn + rounds) % N) {
            ensure!(!wait::interrupted(), "interrupted");
            for (samples, figure) in all[index].iter_mut().zip(measure(variants[index])?) {
                samples.0.push(figure);
            }
        }
        rounds += 1;
    }
    show("rounds", rounds);
    Ok(all)
}

pub fn show(label: impl Display, figure: impl Display) {
    println!("  {:<52} {figure}", label.to_string());
}

pub fn judge(label: impl Display, figure: impl Display, target: &str, met: bool) {
    let verdict = if met { "met" } else { "MISSED" };
    show(label, format!("{figure}  ({verdict}: {target})"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_are_interpolated() {
        let samples = Samples(vec![40.0, 10.0, 20.0, 30.0]);
        assert_eq!(samples.to_string(), "25.0 [17.5, 32.5]");
    }

    #[test]
    fn samples_stay_with_their_variant_as_the_order_turns() {
        let mut order = Vec::new();
        let [[one], [two]] = interleave(0, [1.0, 2.0], |variant| {
            order.push(variant);
            Ok([variant])
        })
        .unwrap();
        assert_eq!(order, [1.0, 2.0, 2.0, 1.0, 1.0, 2.0]);
        assert_eq!((one.0, two.0), (vec![1.0; 3], vec![2.0; 3]));
    }
}
