use std::{collections::BTreeMap, fs, path::Path};

/// What the kernel and a card count for one port, for all programs on the host.
///
/// Only these show the transport's own retries. Their names are the driver's, such as
/// `local_ack_timeout_err` and `packet_seq_err` on mlx5, or `completer_retry_err` on Soft-RoCE.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CardCounters {
    /// The card's name.
    pub device: String,
    /// The port's number.
    pub port: u8,
    /// Each counter by its name in sysfs. It is empty where sysfs is hidden.
    pub values: BTreeMap<String, u64>,
}

impl CardCounters {
    pub(super) fn read(sysfs: &Path, device: &str, port: u8) -> Self {
        let folder = sysfs.join(format!("class/infiniband/{device}/ports/{port}"));
        let files = ["counters", "hw_counters"].map(|group| fs::read_dir(folder.join(group)));
        let values = files.into_iter().flatten().flatten().flatten().filter_map(|file| {
            // That one is a setting: how long the kernel keeps a reading.
            let name = file.file_name().into_string().ok().filter(|name| name != "lifespan")?;
            Some((name, fs::read_to_string(file.path()).ok()?.trim().parse().ok()?))
        });
        Self { device: device.into(), port, values: values.collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_groups_are_read_without_settings_and_what_is_no_number() {
        let sysfs = std::env::temp_dir().join(format!("verbline-counters-{}", std::process::id()));
        for (file, text) in [
            ("counters/port_xmit_data", "12\n"),
            ("counters/symbol_error", "N/A (no PMA)\n"),
            ("hw_counters/lifespan", "10\n"),
            ("hw_counters/packet_seq_err", "3\n"),
        ] {
            let path = sysfs.join("class/infiniband/card/ports/1").join(file);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, text))
                .unwrap();
        }
        let [first, second] = [1, 2].map(|port| CardCounters::read(&sysfs, "card", port).values);
        fs::remove_dir_all(sysfs).unwrap();
        assert_eq!(first, [("packet_seq_err".into(), 3), ("port_xmit_data".into(), 12)].into());
        assert!(second.is_empty());
    }
}
