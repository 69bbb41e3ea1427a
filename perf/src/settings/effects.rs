//! The flags that were given, but change nothing in this run. None of them passes in silence.

use super::{Settings, device::port_of, length::Length};
use crate::cli::{ForcedLink, Operation, WaitName};
use verbline::{
    Device,
    info::{FabricKind, LinkLayer},
};

/// Flags by their long names, whether they have an effect, and what it takes for that.
type Rule = (&'static [&'static str], bool, &'static str);

impl Settings {
    /// A line for each such flag. The peer is a stock perftest if `is_stock`.
    pub fn warnings(&self, device: &Device, is_stock: bool) -> Vec<String> {
        let rules =
            [self.test_rules(is_stock), self.output_rules(), self.device_rules(device, is_stock)];
        let rules = rules.concat();
        let warning = |flag: &String| {
            let unmet = |(flags, holds, _): &&Rule| !holds && flags.contains(&flag.as_str());
            let (.., need) = rules.iter().find(unmet)?;
            Some(format!("--{flag} has no effect on this run: it needs {need}"))
        };
        self.invocation.given.iter().filter_map(warning).collect()
    }

    fn test_rules(&self, is_stock: bool) -> Vec<Rule> {
        use Operation::{Atomic, Read, Send, Write};
        let (flags, operation, length) = (&self.flags, self.test.operation, self.length());
        let (is_plain, is_timed) = (!self.is_protocol(), self.is_timed());
        let has_ring = operation == Send && !flags.use_srq && !self.has_own_memory();
        let is_reliable = is_plain && !self.is_lossy();
        let streams_alone = self.is_one_sided() && !self.is_latency();
        vec![
            (&["size"], !flags.all, "a run without -a"),
            (&["iters"], !is_timed, "a run without -D or --run_infinitely"),
            (&["margin"], matches!(length, Length::Time { .. }), "-D, in a run that ends"),
            (&["warm-up"], !is_stock, "a verbline peer"),
            (&["perform_warm_up"], !is_stock || streams_alone, "a verbline peer"),
            (&["atomic_type"], operation == Atomic, "an atomic test"),
            (&["outs"], matches!(operation, Read | Atomic), "a READ or atomic test"),
            (&["inline_size"], matches!(operation, Send | Write), "a send or WRITE test"),
            (&["rx-depth"], !self.is_one_sided(), "a test that receives"),
            (&["use-srq"], operation == Send, "a send test"),
            (&["recv_post_list"], has_ring, "a send test without --use-srq, --mmap or --mr_per_qp"),
            (&["mtu", "cq-mod", "hop_limit", "dlid"], is_plain, "a test of plain queue pairs"),
            (&["qp-timeout", "retry_count"], is_reliable, "a test of plain RC queue pairs"),
            (&["hop_limit", "dlid", "force-link"], !flags.rdma_cm, "a run without -R"),
            (&["mtu"], !flags.rdma_cm || self.is_lossy(), "a run without -R"),
            (&["reversed"], !flags.bidirectional, "a run without -b"),
            (&["tclass"], flags.path.tos.is_none(), "a run without -T"),
            (&["MGID"], flags.path.multicast, "-g"),
            (&["mmap-offset"], flags.memory.mmap.is_some(), "--mmap"),
            (&["vector"], self.wait_name() != WaitName::Spin, "-e"),
            (&["rate_units", "rate_limit_type"], flags.pace.rate_limit.is_some(), "--rate_limit"),
            (&["burst_size"], self.message_rate_limit(1).is_some(), "--rate_limit of the type SW"),
            (
                &["wait_destroy", "limit_bw", "limit_msgrate"],
                !flags.run_infinitely,
                "a run that ends",
            ),
        ]
    }

    fn output_rules(&self) -> Vec<Rule> {
        let (flags, output) = (&self.flags, &self.flags.output);
        vec![
            (&["report_gbits", "noPeak"], !self.is_latency(), "a bandwidth test"),
            (&["report_gbits", "noPeak", "report-cycles"], !flags.json, "a run without --json"),
            (&["report-both"], flags.bidirectional, "-b"),
            (&["report-both"], !flags.run_infinitely || flags.json, "a run that ends"),
            (&["cpu_util"], self.is_timed(), "-D"),
            (&["out_json_file"], output.out_json, "--out_json"),
            (
                &["report-both", "report-per-port", "report-histogram", "report-unsorted"],
                output.only.is_none(),
                "a run without --output",
            ),
            (
                &["cpu_util", "noPeak"],
                output.only.is_none() || output.out_json,
                "a run without --output",
            ),
        ]
    }

    fn device_rules(&self, device: &Device, is_stock: bool) -> Vec<Rule> {
        let (fabric, port) = (device.fabric(), port_of(device).ok());
        let is_card = fabric == FabricKind::Verbs;
        let is_routed = is_card || (fabric == FabricKind::Net && !self.is_protocol());
        let has_lids = port.is_some_and(|port| port.link_layer == LinkLayer::InfiniBand);
        let adds_gid = has_lids && self.flags.path.force_link == Some(ForcedLink::Ethernet);
        let picks_ipv6 = self.flags.rdma_cm || port.is_some_and(|port| self.picks_ipv6_gid(port));
        vec![
            (&["sl", "vector", "pkey_index", "force-link"], is_card, "a card"),
            (&["disable_pcie_relaxed", "use_old_post_send"], is_card, "a card"),
            // On RoCE the kernel takes a unicast hop limit from its own route.
            (
                &["hop_limit"],
                has_lids || (is_routed && self.flags.path.multicast),
                "InfiniBand, or -g",
            ),
            (
                &["tclass", "tos", "qp-timeout", "retry_count"],
                is_routed,
                "a card, or plain queue pairs on net",
            ),
            (
                &["qp-timeout", "retry_count"],
                !is_card || device.capabilities().ack_timeout,
                "a card with an ack timeout",
            ),
            (&["outs"], fabric != FabricKind::Shm, "a card or net"),
            (
                &["force-link"],
                is_stock || !adds_gid,
                "a stock peer, since a verbline one gets both the LID and the GID",
            ),
            (&["dlid"], has_lids, "InfiniBand"),
            (&["ipv6"], picks_ipv6, "-R, or RoCE without -x"),
        ]
    }
}
