//! Fuzz checks of remote windows.

use super::RemoteWindow;
use crate::fuzz_input::{Input, check_text};

const SOUND: &str = "window1:7f0000001000:10000:3fe";

pub(crate) fn remote_window_text(input: &mut Input<'_>) -> bool {
    let Some(window) = check_text::<RemoteWindow>(input, SOUND) else { return false };
    assert_eq!(RemoteWindow::from_bytes(&window.to_bytes()).unwrap(), window);
    true
}

pub(crate) fn remote_window_bytes(input: &mut Input<'_>) -> bool {
    let (offset, len) = (input.number(), input.number());
    let bytes = input.like(&SOUND.parse::<RemoteWindow>().unwrap().to_bytes());
    let Ok(window) = RemoteWindow::from_bytes(&bytes) else { return false };
    assert_eq!(window.to_bytes()[..], bytes);
    let inside = offset.checked_add(len).is_some_and(|end| end <= window.len());
    assert_eq!(window.slice(offset, len).ok().map(|part| part.len()), inside.then_some(len));
    true
}
