//! The flags of perftest that are known only so that they can be refused with a reason.

use clap::{Arg, ArgMatches, Args, Command, Error, FromArgMatches, error::ErrorKind};

/// Each reason completes the words "the flag …".
const REFUSED: &[(&[&str], &str)] = &[
    (
        &[
            "aes_xts",
            "aes_block_size",
            "encrypt_on_tx",
            "sig_before",
            "data_enc_keys_number",
            "data_enc_key_app_path",
            "kek_path",
            "credentials_path",
        ],
        "needs a vendor's hardware: the encryption engine of NVIDIA's cards",
    ),
    (
        &["log_dci_streams", "log_active_dci_streams"],
        "needs a vendor's hardware: the DC transport of NVIDIA's cards",
    ),
    (&["inline_recv"], "needs a vendor's hardware: NVIDIA's cards put a payload in its completion"),
    (&["typical_pkt_size"], "needs a vendor's hardware: the packet pacing of NVIDIA's cards"),
    (&["use_cuda", "use_cuda_bus_id", "use_rocm"], "needs a vendor's hardware: a GPU"),
    (&["odp"], "needs a card with on-demand paging, and verbline pins all that it registers"),
    (
        &["dont_xchg_versions"],
        "is for peers older than perftest 5.70, whose handshake perftest has dropped as well",
    ),
];

/// Parsing this fails if any of them is given.
#[derive(Clone, Debug)]
pub struct Refused;

impl Args for Refused {
    fn augment_args(command: Command) -> Command {
        let names = REFUSED.iter().flat_map(|(names, _)| *names);
        let flag = |&name| Arg::new(name).long(name).hide(true).num_args(0..=1);
        command.args(names.map(|name| flag(name).default_missing_value("")))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Refused {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        for (names, reason) in REFUSED {
            if let Some(name) = names.iter().find(|name| matches.contains_id(name)) {
                let message = format!("--{name} {reason}. Leave it out");
                return Err(Error::raw(ErrorKind::InvalidValue, message));
            }
        }
        Ok(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(drop)
    }
}
