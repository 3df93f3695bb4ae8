%% This module declares and deletes the shim's queues. A vhost has the queue x-delayed.shim, and one more for each
%% delayed exchange that a delayed message has reached through another exchange. An exchange with a default delay
%% has queues of its own, whose arguments give the sidecar that delay.
%%
%% The broker lists a quorum queue before that queue takes messages. So a node uses a queue only once it has found
%% or declared it under a lock, which it then records as {{ready, Queue}}.
-module(xdelay_shim_queues).
-behaviour(gen_server).
-export_type([target/0]).
-export([ensure/2, list/0, is_in_use/2, describe/1, stat/1, sweep/2, exempt_from_policies/1]).
-export([start_link/0, init/1, handle_call/3, handle_cast/2]).

%% The target of a queue is the exchange that its messages are for, `any` for the vhost's queue, or `none` for
%% the queue that drops what it gets.
-type target() :: binary() | {Way :: binary(), Exchange :: binary(), DefaultDelay :: binary()} | any | none.

%% Returns the queue for a target, and whether it exists.
-spec ensure(binary(), target()) -> {rabbit_amqqueue:name(), boolean()}.
ensure(VHost, Target) ->
    Queue = {resource, VHost, queue, name(Target)},
    IsReady = ets:member(xdelay_shim, {ready, Queue}) andalso rabbit_amqqueue:exists(Queue),
    {Queue, IsReady orelse gen_server:call(xdelay_shim_queues, {declare, Queue, Target}, infinity)}.

%% The broker ends a connection if the text of an error is too long, and that text may have a queue's name.
name(any) ->
    <<"x-delayed.shim">>;
name(none) ->
    <<"x-delayed.shim.discard">>;
name({Way, Exchange, Default}) ->
    <<"x-delayed.shim.default.", (binary:encode_hex(erlang:md5([Way, 0, Default, 0, Exchange])))/binary>>;
name(Exchange) ->
    case byte_size(Exchange) =< 200 andalso << <<C>> || <<C>> <= Exchange, C > 127 >> =:= <<>> of
        true -> <<"x-delayed.shim.to.", Exchange/binary>>;
        false -> <<"x-delayed.shim.hash.", (binary:encode_hex(erlang:md5(Exchange)))/binary>>
    end.

-spec list() -> [{rabbit_amqqueue:name(), target()}].
list() ->
    [{Queue, Target} || {resource, _, _, <<"x-delayed.shim", _/binary>> = Name} = Queue <- rabbit_amqqueue:list_names(),
                        {ok, Record} <- [rabbit_amqqueue:lookup(Queue)],
                        Target <- [target(Record)],
                        name(Target) =:= Name].

target(Record) ->
    Arguments = amqqueue:get_arguments(Record),
    case [Text || Key <- [<<"way">>, <<"exchange">>, <<"default">>],
                  {longstr, Text} <- [rabbit_misc:table_lookup(Arguments, <<"x-delayed-", Key/binary>>)]] of
        [Way, Exchange, Default] -> {Way, Exchange, Default};
        [Exchange] -> Exchange;
        _ -> any
    end.

%% Returns a target as fields, for the queue's arguments and for the sidecar.
-spec describe(target()) -> rabbit_framing:amqp_table().
describe({Way, Exchange, Default}) ->
    [{<<"way">>, longstr, Way}, {<<"default">>, longstr, Default} | describe(Exchange)];
describe(Target) ->
    [{<<"exchange">>, longstr, Target} || is_binary(Target)].

%% Returns true if an exchange may route to the target's queue.
-spec is_in_use(binary(), target()) -> boolean().
is_in_use(VHost, {_, Exchange, Default}) ->
    case rabbit_exchange:lookup({resource, VHost, exchange, Exchange}) of
        {ok, X} -> xdelay_shim_exchange:default_delay(X) =:= Default;
        _ -> false
    end;
is_in_use(VHost, Target) ->
    Target =:= any orelse xdelay_shim_exchange:is_delayed({resource, VHost, exchange, Target}).

%% Returns the numbers of waiting messages and of consumers, but only if the queue itself gives them.
-spec stat(rabbit_amqqueue:name()) -> {ok, non_neg_integer(), non_neg_integer()} | term().
stat(Queue) ->
    catch rabbit_fifo_client:stat(amqqueue:get_pid(element(2, rabbit_amqqueue:lookup(Queue)))).

%% Deletes the queue of a deleted exchange, unless a message may be in it or on its way to it. A node that wants
%% to route to the queue after the first step has to take the lock, and is ready again afterwards.
-spec sweep(rabbit_amqqueue:name(), target()) -> term().
sweep({resource, VHost, _, _} = Queue, Target) ->
    OnAll = fun(Function) ->
        lists:usort(erpc:multicall(xdelay_shim:nodes(), ets, Function, [xdelay_shim, {ready, Queue}], 5000))
    end,
    [{ok, true}] = OnAll(delete),
    timer:sleep(1000),
    with_lock(Queue, fun() ->
        OnAll(member) =:= [{ok, false}]
            andalso not is_in_use(VHost, Target)
            andalso stat(Queue) =:= {ok, 0, 0}
            andalso rabbit_amqqueue:delete(element(2, rabbit_amqqueue:lookup(Queue)), false, false, <<"xdelay">>)
    end).

%% Only the policy with the highest priority applies to a queue. These two keep a user's policy for all queues
%% from dropping or refusing the messages in xdelay's. An operator may change them, and they then stay so.
-spec exempt_from_policies(binary()) -> ok.
exempt_from_policies(VHost) ->
    Name = name(any),
    [ok = rabbit_policy:Set(VHost, Name, <<"^x-delayed([.].*)?$">>, [{<<"delivery-limit">>, 16#7FFFFFFF}],
                            16#7FFFFFFF, <<"queues">>, <<"xdelay">>)
     || {Lookup, Set} <- [{lookup, set}, {lookup_op, set_op}], rabbit_policy:Lookup(VHost, Name) =:= not_found],
    ok.

%% The server owns the shim's table, and lets one process of its node at a time ask for the lock.
-spec start_link() -> gen_server:start_ret().
start_link() ->
    gen_server:start_link({local, xdelay_shim_queues}, xdelay_shim_queues, [], []).

-spec init([]) -> {ok, none}.
init([]) ->
    ets:new(xdelay_shim, [named_table, public, ordered_set, {read_concurrency, true}]),
    {ok, none}.

-spec handle_call({declare, rabbit_amqqueue:name(), target()}, gen_server:from(), none) -> {reply, boolean(), none}.
handle_call({declare, Queue, Target}, _, none) ->
    try
        {reply, with_lock(Queue, fun() ->
            rabbit_amqqueue:exists(Queue) orelse declare(Queue, Target),
            ets:insert(xdelay_shim, {{ready, Queue}})
        end), none}
    catch _:Cause ->
        logger:error("xdelay_shim cannot declare ~ts: ~0tP", [rabbit_misc:rs(Queue), Cause, 20]),
        {reply, false, none}
    end.

-spec handle_cast(term(), none) -> {noreply, none}.
handle_cast(_, none) ->
    {noreply, none}.

%% The limits on the number of queues are not checked, because a message that is being dead-lettered would be lost.
declare({resource, VHost, _, _} = Queue, Target) ->
    ok = exempt_from_policies(VHost),
    Arguments = [{<<"x-queue-type">>, longstr, <<"quorum">>} | arguments(Target)],
    Record = amqqueue:new(Queue, none, true, false, none, Arguments, VHost, #{user => <<"xdelay">>},
                          rabbit_quorum_queue),
    {Outcome, _} = rabbit_quorum_queue:declare(rabbit_queue_decorator:set(rabbit_policy:set(Record)), node()),
    true = lists:member(Outcome, [new, existing]),
    %% A node saves the name of a new queue half a second later. If it were killed before, it would forget the queue's
    %% confirmed messages.
    _ = erpc:multicall(xdelay_shim:nodes(), dets, sync, [ra_directory_reverse], 5000),
    erpc:multicast(xdelay_shim:nodes(), xdelay_shim_poll, on_new_queue, []).

arguments(none) ->
    [{<<"x-message-ttl">>, signedint, 0}];
%% These arguments are those of the sidecar's other queues, whose reasons are in broker/topology.rs.
arguments(Target) ->
    [{<<"x-dead-letter-exchange">>, longstr, <<"x-delayed.expired">>},
     {<<"x-dead-letter-strategy">>, longstr, <<"at-least-once">>},
     {<<"x-overflow">>, longstr, <<"reject-publish">>},
     {<<"x-delivery-limit">>, signedint, 16#7FFFFFFF},
     {<<"x-delayed-retry-min">>, signedint, 0},
     {<<"x-consumer-disconnected-timeout">>, signedint, 0}
     | [{<<"x-delayed-", Key/binary>>, Type, Text} || {Key, Type, Text} <- describe(Target)]].

with_lock(Queue, Fun) ->
    global:trans({{xdelay_shim, Queue}, self()}, Fun).
