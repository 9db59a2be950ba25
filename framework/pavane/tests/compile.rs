//! The compiler's messages are part of the API, and are pinned here.

#[test]
fn mistakes_are_refused_on_the_users_own_token() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
