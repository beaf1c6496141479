//! How many connections a second the recorder keeps up with.

use anyhow::Result;

use super::{
    load::Load,
    rig::{self, CLIENT, Rig},
    sample::{judge, show},
};

const SECONDS: u32 = 30;
const RATES: [u32; 3] = [10_000, 20_000, 40_000];

pub fn run(rig: &Rig) -> Result<()> {
    let (webhook, _server) = rig.echo_webhook()?;
    let to = webhook.frontend();
    let mut highest = 0;
    for rate in RATES {
        let recorder = rig.record_client()?;
        let seconds = SECONDS;
        let made = rig.client(CLIENT, &Load::Flood { to, rate, seconds })? as u64;
        let share = rig::cpu(&recorder.daemon)? / f64::from(SECONDS) * 100.0;
        let peak = rig::memory(&recorder.daemon, "VmHWM")?;
        let recorded = rig::tally(recorder, to)?;
        let reached = made / u64::from(SECONDS);
        show(
            format!("{reached} a second for {SECONDS} s"),
            format!(
                "{} of {made} recorded, {} gaps; {share:.0}% of a core, peak {peak:.0} MiB",
                recorded.connections, recorded.gaps
            ),
        );
        if recorded.connections < made || recorded.gaps > 0 {
            break;
        }
        highest = reached.max(highest);
        if reached < u64::from(rate) {
            show("", "the client can go no faster");
            break;
        }
    }
    judge(
        "highest rate with none lost",
        highest,
        "10000",
        highest >= 10_000,
    );
    Ok(())
}
