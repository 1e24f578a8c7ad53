use super::*;

/// A sale with that outcome and that many orders, while its connections are being cut.
fn stored(orders: u32, outcome: Outcome) -> impl FnOnce(&mut History) {
    move |history| {
        history.fault(Fault::CutShopLink, 1000, 1001);
        history.sale(1, "shelf", 1000, outcome);
        (0..orders).for_each(|_| history.order(1, "shelf"));
    }
}

#[test]
fn a_result_given_before_a_commit_that_failed_is_found() {
    assert_finds([OrderLost(1)], stored(0, Outcome::Done));
    assert_finds([NotSoldOut(1)], stored(0, Outcome::SoldOut));
}

#[test]
fn an_order_is_stored_once_and_only_if_its_sale_may_have_committed() {
    for outcome in [Outcome::Done, Outcome::Cancelled, Outcome::CommitUnknown] {
        assert_finds([], stored(1, outcome.clone()));
        assert_finds([OrderRepeated(1)], stored(2, outcome));
    }
    for outcome in [Outcome::Declined, Outcome::Panicked, Outcome::Unavailable] {
        assert_finds([], stored(0, outcome.clone()));
        assert_finds([FailedOrderStored(1)], stored(1, outcome));
    }
    assert_finds([StrayOrder(1)], |h| h.order(1, "shelf"));
}

#[test]
fn the_stock_is_what_the_orders_leave() {
    for error in [-1, 1] {
        assert_finds([WrongStock("shelf".into(), error)], |h| {
            *h.sales.stock.get_mut("shelf").unwrap() += error;
        });
    }
    assert_finds([WrongStock("shelf".into(), 2)], |h| {
        h.sales.stock.remove("shelf");
    });
    assert_finds([Oversold("popular".into(), 1)], |h| {
        h.sale(1, "popular", 1000, Outcome::Done);
        h.order(1, "popular");
    });
}

#[test]
fn a_sale_fails_only_under_a_fault_that_reaches_it() {
    let under = |fault| {
        move |h: &mut History| {
            h.sale(1, "shelf", 1000, Outcome::Unavailable);
            h.fault(fault, 900, 1100);
        }
    };
    assert_finds([], under(Fault::FreezeWorker));
    assert_finds([UnexplainedFailure(1)], under(Fault::Restart));
}

#[test]
fn a_sale_may_wait_long_only_while_others_commit() {
    let slow = |h: &mut History| {
        h.sale(1, "popular", 1000, Outcome::SoldOut);
        h.calls.get_mut(&1).unwrap().end = Some((ms(8000), Outcome::SoldOut));
    };
    assert_finds([NotFreedInTime("popular".into(), 1, ms(7000))], slow);
    assert_finds([], |h| {
        slow(h);
        h.sale(2, "popular", 4000, Outcome::SoldOut);
    });
}
