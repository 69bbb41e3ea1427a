use crate::source::{self, Method};

/// Their examples only compile, because no software fabric has a QP1.
const NEED_A_CARD: [&str; 2] = ["general_services", "subnet_administrator"];

#[track_caller]
fn expect_of_each(applies: impl Fn(&Method) -> bool, holds: impl Fn(&Method) -> bool) {
    let checked: Vec<_> = source::methods().into_iter().filter(applies).collect();
    let lacking = checked.iter().filter(|method| !holds(method));
    let lacking: Vec<_> = lacking.map(|it| format!("{}::{}", it.owner, it.name)).collect();
    assert!(!checked.is_empty() && lacking.is_empty(), "{lacking:#?}");
}

#[test]
fn each_async_call_has_an_example_that_runs_it() {
    expect_of_each(Method::is_async, |Method { name, docs, .. }| {
        let example = docs.split("```").nth(1).unwrap_or_default();
        let runs = example.starts_with('\n') || NEED_A_CARD.contains(&name.as_str());
        let included = example.contains("example_agents.txt") && name == "address_handle";
        runs && (example.contains(&format!("{name}(")) || included)
    });
}

#[test]
fn each_async_call_tells_what_cancelling_does() {
    expect_of_each(Method::is_async, |method| method.docs.contains("\n# Cancel safety\n"));
}

#[test]
fn each_call_that_can_fail_tells_how() {
    let can_fail = |method: &Method| {
        ["Result<", "Post", "Recv<", "RecvInto<"].iter().any(|it| method.output().contains(it))
    };
    expect_of_each(can_fail, |method| method.docs.contains("\n# Errors\n"));
}

#[test]
fn each_message_in_troubleshooting_is_in_the_code() {
    let text = source::files().concat();
    let code = text.lines().map(str::trim_start).filter(|line| !line.starts_with("//"));
    // A string that goes on in the next line ends with a backslash.
    let code = code.collect::<Vec<_>>().join("\n").replace("\\\n", "");
    let page = source::read("docs/troubleshooting.md");
    let rows = page.split("\n| message |").skip(1).flat_map(|table| {
        table.lines().skip(2).map_while(|row| row.strip_prefix("| ")?.split(" |").next())
    });
    let messages: Vec<_> = rows.collect();
    let is_in = |line: &str, message: &str| message.split('…').all(|part| line.contains(part));
    let stale: Vec<_> =
        messages.iter().filter(|message| !code.lines().any(|line| is_in(line, message))).collect();
    assert!(!messages.is_empty() && stale.is_empty(), "{stale:#?}");
}
