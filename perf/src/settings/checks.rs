//! The flags that a test refuses, alone or together.

use super::{ATOMIC_SIZE, Settings, length::Length};
use crate::cli::{Figure, LimiterKind, Operation, RateUnit, Test, TransportName, spelling};
use anyhow::{Result, bail};
use verbline::address::Mtu;

impl Settings {
    pub(super) fn check(&self) -> Result<()> {
        use Operation::{Atomic, Call, Connection, Read, Send, Tagged, Transfer, Write};
        let (Test { name, operation, .. }, flags) = (self.test, &self.flags);
        let (latency, transport) = (self.is_latency(), flags.connection);
        let has_transport = match operation {
            Send => true,
            Tagged => transport == TransportName::Ud,
            Write => transport != TransportName::Ud,
            Read | Atomic | Connection | Call | Transfer => transport == TransportName::Rc,
        };
        if !has_transport {
            bail!("{name} does not run on {}", spelling(transport));
        }
        let watches_memory = latency && operation == Write;
        let sizes = self.sizes(Mtu::MAX);
        let (output, pace, is_plain) = (&flags.output, &flags.pace, !self.is_protocol());
        let is_for_latency = output.only.map(|figure| figure == Figure::Latency);
        for (wrong, flag) in [
            (latency && flags.bidirectional, "-b"),
            (operation == Call && flags.bidirectional, "-b"),
            (operation == Call && flags.post_list.is_some(), "-l"),
            (latency && flags.queue_pairs > 1, "-q"),
            (latency && flags.post_list.is_some(), "-l"),
            (latency && flags.iters < 2, "-n below 2"),
            (latency && flags.run_infinitely, "--run_infinitely"),
            (latency && (output.limit_bw.is_some() || output.limit_msgrate.is_some()), "-w or -y"),
            (!latency && flags.report_histogram, "-H"),
            (!latency && output.report_unsorted, "-U"),
            (!latency && output.report_cycles, "-C"),
            (is_for_latency == Some(!latency), "that figure for --output"),
            (!(latency && is_plain) && pace.latency_gap.is_some(), "--latency_gap"),
            ((latency || !is_plain) && pace.rate_limit.is_some(), "--rate_limit"),
            ((latency || !is_plain) && flags.path.dualport, "-O"),
            (!is_plain && flags.reversed, "--reversed"),
            (!is_plain && self.has_own_memory(), "--mr_per_qp or --mmap"),
            (operation == Transfer && flags.bidirectional, "-b"),
            (operation == Transfer && flags.post_list.is_some(), "-l"),
            (operation != Transfer && flags.transfer.are_given(), "--pages, --read-pages or --vec"),
            (operation != Send && flags.path.multicast, "-g"),
            (self.is_one_sided() && flags.use_srq, "--use-srq"),
            (operation == Atomic && sizes != [ATOMIC_SIZE], "a size other than 8"),
            (watches_memory && sizes.contains(&0), "a size of 0"),
            (watches_memory && flags.events, "-e, because a WRITE raises no event"),
        ] {
            if wrong {
                bail!("{name} does not take {flag}");
            }
        }
        if flags.post_list > Some(self.send_depth()) {
            bail!("-l is above the send depth of {}: raise -t", self.send_depth());
        }
        self.check_combinations(sizes.len())
    }

    fn check_combinations(&self, sizes: usize) -> Result<()> {
        let (flags, pace) = (&self.flags, &self.flags.pace);
        let is_all_margin =
            matches!(self.length(), Length::Time { measured, .. } if measured.is_zero());
        let has_mute_end = self.is_latency() && self.has_passive_end();
        for (wrong, complaint) in [
            (flags.rdma_cm && flags.connection == TransportName::Uc, "-R needs -c RC or -c UD"),
            (
                flags.path.multicast && flags.queue_pairs > 1,
                "-g takes one queue pair: leave out -q",
            ),
            (flags.run_infinitely && sizes > 1, "--run_infinitely takes one size"),
            (is_all_margin, "the margins leave nothing to measure: make -D more than twice -f"),
            (
                flags.pair && flags.reversed && has_mute_end,
                "with --reversed only the server has this result, and --pair shows the client's",
            ),
            (
                pace.rate_limit_type == LimiterKind::PacketPacing,
                "--rate_limit_type PP needs a vendor's hardware: the packet pacing of NVIDIA's cards. Choose HW or SW",
            ),
            (
                self.static_rate().is_some() && pace.rate_units == RateUnit::Messages,
                "a card limits bits and not messages: add --rate_limit_type SW",
            ),
        ] {
            if wrong {
                bail!(complaint);
            }
        }
        Ok(())
    }
}
