%% This module is the stand-in's exchange type. It routes as a direct exchange, whatever x-delayed-type says.
-module(rabbit_exchange_type_delayed_message).
-behaviour(rabbit_exchange_type).
-compile([export_all, nowarn_export_all]).

-rabbit_boot_step({?MODULE, [{mfa, {rabbit_registry, register, [exchange, <<"x-delayed-message">>, ?MODULE]}},
                             {cleanup, {rabbit_registry, unregister, [exchange, <<"x-delayed-message">>]}},
                             {enables, recovery}]}).

-spec route(tuple(), term(), map()) -> list().
route(Exchange, Message, _) ->
    case {mc:x_header(<<"x-delay">>, Message), whereis(rabbit_delayed_message)} of
        {{_, Ms}, Process} when Ms > 0, Process =/= self() ->
            ok = gen_server:call(Process, {delay_message, Exchange, Message, Ms}, infinity),
            [];
        _ ->
            rabbit_router:match_routing_key(element(2, Exchange), mc:routing_keys(Message))
    end.

description() -> [].
serialise_events() -> false.
validate(_) -> ok.
validate_binding(_, _) -> ok.
create(_, _) -> ok.
delete(_, _) -> ok.
policy_changed(_, _) -> ok.
add_binding(_, _, _) -> ok.
remove_bindings(_, _, _) -> ok.
assert_args_equivalence(_, _) -> ok.
info(_) -> [{messages_delayed, rabbit_delayed_message:count()}].
info(_, _) -> [].
