//! The frame that most scenarios share: a webhook to break, its healthy twin, and a recorder.

use anyhow::{Result, ensure};

use crate::lab::{Finding, Lab, Recorder, Spec, Trace, Verdict, Webhook};

pub struct Incident<'a> {
    pub recorder: Recorder,
    pub webhook: Webhook<'a>,
    /// Like the webhook in all but the fault. It is called while the fault stands, so a scenario
    /// that expects one failure also shows that a healthy webhook gives none.
    pub twin: Webhook<'a>,
}

impl<'a> Incident<'a> {
    /// Installs both webhooks, starts to record, and makes one healthy call.
    pub fn begin(lab: &'a Lab, spec: Spec) -> Result<Self> {
        let webhook = Webhook::install(lab, spec)?;
        let twin = Webhook::install(
            lab,
            Spec {
                name: "twin",
                ..spec
            },
        )?;
        let recorder = lab.record()?;
        webhook.passes()?;
        Ok(Self {
            recorder,
            webhook,
            twin,
        })
    }

    /// The webhook's call fails with `expected`, and the twin's passes.
    pub fn fails_with(&mut self, expected: &str) -> Result<String> {
        let error = self.webhook.fails_with(expected)?;
        self.twin.passes()?;
        self.recorder.settle()?;
        Ok(error)
    }

    /// Sees the healed webhook answer, and ends the recording.
    pub fn end(self) -> Result<Ended> {
        self.webhook.recovers()?;
        Ok(Ended {
            service: self.webhook.id(),
            webhook: self.webhook.name(),
            trace: self.recorder.stop()?,
        })
    }
}

pub struct Ended {
    pub trace: Trace,
    service: String,
    webhook: String,
}

impl Ended {
    /// The trace gives one failure: this cause, on the broken webhook, healed. `check` asserts more.
    pub fn blames(
        &self,
        cause: &str,
        check: impl FnOnce(Finding) -> Result<Finding>,
    ) -> Result<()> {
        let verdict = self.trace.explain()?;
        check(self.only_failure(&verdict, cause)?.healed()?).map(drop)
    }

    pub fn only_failure<'v>(&self, verdict: &'v Verdict, cause: &str) -> Result<Finding<'v>> {
        let finding = verdict.failure(cause)?.has("service", &*self.service)?;
        let named = finding.json["webhooks"].to_string().contains(&self.webhook);
        ensure!(
            named,
            "{cause} should name {}:\n{}",
            self.webhook,
            verdict.text
        );
        Ok(finding)
    }
}
