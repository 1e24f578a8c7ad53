use super::*;

/// Call 1 is cancelled with its write in flight. Its lease ends at 2010.
fn cancel_in_flight(history: &mut History) {
    history.hold(1, PlainWrite, 1, 1000, 1010).end = Some((ms(1020), Outcome::Cancelled));
}

#[test]
fn a_cancelled_write_may_not_land_on_the_next_holders() {
    assert_finds([Overlap(key(), 1, 2), WriteLost(2, 1)], |h| {
        cancel_in_flight(h);
        h.hold(2, PlainWrite, 2, 1030, 1040);
        h.write(2, 1035, 0, 1);
        h.write(1, 1300, 2, 0);
    });
}

#[test]
fn a_cancelled_write_that_lands_before_the_next_holder_is_fine() {
    assert_finds([], |h| {
        cancel_in_flight(h);
        h.write(1, 1300, 0, 1);
        h.hold(2, PlainWrite, 2, 2050, 2060);
        h.write(2, 2055, 1, 1);
    });
}

#[test]
fn a_write_that_lands_after_its_lease_is_only_counted() {
    let mut history = good();
    cancel_in_flight(&mut history);
    history.hold(2, PlainWrite, 2, 2050, 2060);
    history.write(2, 2055, 0, 1);
    history.write(1, 2500, 2, 0);
    let verdict = check(&history);
    assert_eq!((verdict.violations, verdict.late_writes), (vec![], 1));
}
