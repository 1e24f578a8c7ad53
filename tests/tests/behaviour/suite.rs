//! Which cases run where. A case runs on `shared` servers, on `private` ones, or `alone`.
//! One that is missing here is dead code, which the lints refuse.

macro_rules! cases {
    ($($file:ident { $($servers:ident $case:ident,)+ })+) => {$(
        mod $file {$(
            #[tokio::test]
            async fn $case() {
                crate::cases::$file::$case(crate::site::Site::$servers(super::KIND)).await;
            }
        )+}
    )+};
}

/// Cases for every store.
macro_rules! everywhere {
    () => {
        crate::suite::cases! {
            exclusion {
                shared callers_take_turns_with_rising_tokens,
                shared threads_without_a_runtime_take_turns,
                shared a_held_key_is_busy_until_the_wait_ends,
                shared a_body_stops_before_the_next_holder_starts,
                shared a_plain_function_that_outlasts_its_lease_is_told,
                shared tokens_rise_across_release_expiry_and_new_clients,
                private a_store_that_refuses_writes_fails_closed_and_recovers,
            }
            crowds {
                alone clients_that_start_together_on_an_empty_store_win_each_new_key_once,
                alone hundreds_of_holds_are_renewed_together,
                alone a_thousand_keys_are_held_at_once,
                alone acquires_cancelled_at_random_moments_leave_nothing_held,
            }
            release {
                shared an_uncontended_call_has_released_when_it_returns,
                shared without_a_lock_delay_cancelling_a_body_frees_the_lock_at_once,
                shared dropping_a_guard_frees_the_lock,
                shared a_cancelled_waiter_leaves_the_queue,
                shared an_expired_holder_cannot_release_its_successor,
                shared shutdown_frees_what_it_cancels,
            }
            cancellation {
                shared work_that_outlives_a_cancelled_body_ends_before_the_next_holder,
                shared a_panic_frees_the_lock_after_the_delay,
                shared calls_that_nobody_polls_give_way_and_wait_their_turn_when_polled_again,
                shared a_call_that_nobody_polls_gives_up_its_first_keys,
            }
            renewal {
                shared a_renewed_hold_outlasts_its_ttl_and_ends_with_its_body,
                shared renewal_survives_a_blocked_runtime,
                shared renewal_stops_at_the_longest_hold,
                private renewal_survives_an_error_reply,
            }
            fairness {
                shared clients_are_served_in_order_of_arrival,
                shared a_newcomer_does_not_pass_a_waiter,
                shared a_busy_client_does_not_starve_another,
                shared a_release_just_as_a_waiter_arrives_is_not_missed,
                shared a_waiter_wakes_when_the_lease_ends_and_gets_a_full_lease,
            }
            keys {
                shared long_keys_that_differ_in_the_last_byte_are_distinct,
                shared keys_are_not_folded,
                shared keys_are_never_syntax,
                shared a_waiter_for_an_odd_key_is_served,
                shared namespaces_keep_equal_keys_apart,
                private the_namespace_may_be_empty,
            }
            shared {
                shared readers_hold_together_and_a_writer_waits_for_the_last,
                shared each_reader_has_its_own_lease,
                shared readers_behind_a_writer_enter_together,
                shared a_waiting_writer_keeps_new_readers_out_until_it_is_cancelled,
                shared a_stream_of_readers_does_not_starve_a_writer,
                shared different_modes_exclude_each_other,
            }
            permits {
                shared any_holder_that_leaves_admits_one_more,
                shared contenders_never_outnumber_the_permits,
                shared each_caller_is_held_to_its_own_count,
                shared a_cancelled_waiter_takes_no_permit,
            }
            several_keys {
                shared all_are_held_each_with_a_rising_token,
                shared opposite_orders_do_not_deadlock,
                shared a_refused_or_cancelled_acquire_leaves_nothing_held,
                shared early_keys_stay_held_while_a_later_one_is_awaited,
                shared losing_one_key_loses_the_hold,
            }
            jobs {
                shared a_job_on_every_instance_runs_once,
                shared a_minimum_hold_outlasts_the_lease_and_shutdown_and_then_ends,
                shared a_minimum_hold_keeps_every_mode_out,
                shared a_job_that_outlasts_its_minimum_frees_the_lock_at_its_end,
                shared a_cancelled_waiter_starts_no_minimum_hold,
                shared a_condition_is_awaited_without_the_lock_and_met_with_it,
                shared a_condition_that_stays_false_is_busy_and_holds_nothing,
            }
            operators {
                shared the_list_says_who_holds,
                shared the_list_shows_the_modes_of_holders_and_waiters,
                shared a_prefix_is_plain_text,
                shared a_revoked_body_stops_before_the_next_holder_starts,
                shared revoking_leaves_the_lease_to_run_out,
                shared revoking_reaches_every_reader_and_no_later_holder,
            }
        }
    };
}

/// Cases for the stores that processes share.
macro_rules! across_processes {
    () => {
        crate::suite::cases! {
            crashes {
                shared processes_take_turns,
                shared a_killed_holder_is_succeeded,
                shared a_frozen_holder_is_succeeded_and_takes_no_more_steps,
                shared a_holder_whose_machine_was_suspended_takes_no_more_steps,
                shared a_frozen_reader_is_succeeded,
                shared a_frozen_permit_holder_is_succeeded,
                shared a_killed_holder_of_several_keys_is_succeeded,
                shared a_frozen_holder_of_several_keys_is_succeeded,
                shared a_killed_holders_permit_comes_back,
                shared a_writer_waits_for_a_killed_reader_and_a_living_one,
                shared a_minimum_hold_outlasts_a_killed_holder,
                shared a_minimum_hold_outlasts_a_frozen_holder,
                shared killed_waiters_delay_the_next_only_once,
                shared frozen_waiters_delay_the_next_only_once_and_queue_again,
            }
            footprint {
                private used_keys_leave_nothing_in_the_store,
                private a_dead_process_and_a_past_job_leave_nothing_in_the_store,
                shared a_thousand_waiting_callers_use_next_to_no_cpu,
            }
        }
    };
}

/// Cases for the stores that have servers.
macro_rules! over_a_network {
    () => {
        crate::suite::cases! {
            network {
                shared a_grant_that_arrives_after_cancellation_is_given_back,
                shared a_caller_does_not_inherit_the_long_lease_of_one_cancelled_in_mid_acquire,
                shared a_caller_whose_grant_is_lost_does_not_wait_on_itself,
                shared a_caller_that_gives_up_on_a_lost_grant_leaves_nothing_held,
                shared a_release_that_arrives_late_does_not_free_the_next_hold,
                shared renewal_survives_a_reset_and_a_silent_connection,
                shared a_holder_that_is_cut_off_stops_in_time,
                shared a_holder_that_is_not_heard_stops_in_time,
                shared a_holder_that_hears_nothing_stops_in_time,
                shared a_lease_counts_from_the_request_not_the_reply,
                shared a_waiter_whose_wake_up_is_lost_still_gets_in,
                shared a_body_keeps_its_result_when_the_release_fails,
                shared a_broken_link_is_not_busy_and_ends_the_wait_in_time,
                shared traffic_does_not_grow_with_the_waiting_callers,
            }
            outage {
                private connecting_to_a_server_that_is_down_fails,
                private a_client_recovers_from_a_restart_and_tokens_still_rise,
                private a_client_recovers_from_a_frozen_server,
                shared a_password_shows_in_no_error_log_or_debug_output,
            }
        }
    };
}

/// Cases for the SQL stores.
macro_rules! on_sql {
    () => {
        crate::suite::cases! {
            sql {
                private cancelled_acquires_leave_no_transaction_open,
                shared locks_need_nothing_from_an_exhausted_application_pool,
            }
        }
    };
}

/// Cases for the SQL stores that have servers.
macro_rules! on_sql_servers {
    () => {
        crate::suite::cases! {
            late_writes {
                private a_write_that_a_cancelled_body_had_sent_undoes_no_later_one,
            }
        }
    };
}

pub(crate) use {across_processes, cases, everywhere, on_sql, on_sql_servers, over_a_network};
