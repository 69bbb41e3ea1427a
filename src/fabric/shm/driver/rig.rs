use super::{
    super::{Shm, info},
    *,
};
use crate::fabric::soft::rig;

pub type End = rig::End<Shm>;

impl rig::Rigged for Shm {
    type Driver = ShmDriver;
    const MEMORY: usize = 4 << 20;

    fn open() -> Self {
        Self { info: info(), exports: Arc::new(Exports::new().unwrap()) }
    }

    fn own_driver(&self, selector: Arc<Selector>) -> ShmDriver {
        ShmDriver::new(self.exports.clone(), selector).unwrap()
    }
}
