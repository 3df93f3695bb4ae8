%% This module reads and changes exchanges, and the bindings, policies and shovels that lead to them. The
%% broker's record definitions are not available here, so the code uses the tuples:
%%
%%   {exchange, Name, Type, _, _, Internal, Arguments, ...}
%%   {binding, Source, Key, Destination, Arguments}
-module(topology).
-export([definitions/2, exempt/2, repoint/2, retype/2]).

%% Returns the topology in the shape of a definitions file. The broker's own export would leave out internal
%% exchanges and exclusive queues, which matter here.
definitions(null, _Nodes) ->
    #{exchanges => lists:map(fun exchange/1, rabbit_exchange:list()),
      queues => lists:map(fun queue/1, rabbit_amqqueue:list()),
      bindings => lists:map(fun binding/1, rabbit_binding:list_explicit()),
      policies => lists:map(fun policy/1, rabbit_policy:list()),
      parameters => lists:map(fun shovel/1, rabbit_runtime_parameters:list_component(<<"shovel">>))
                    ++ lists:map(fun operator_policy/1, rabbit_policy:list_op())}.

%% Sets the policies and operator policies that exempt xdelay's queues.
exempt(Exemptions, _Nodes) ->
    lists:foreach(fun exempt/1, Exemptions),
    null.

%% Points bindings, policies and shovels at another exchange.
repoint(Bypasses, _Nodes) ->
    [await_front(rabbit_misc:r(VHost, exchange, Front), 200)
     || #{<<"vhost">> := VHost, <<"to">> := <<"x-delayed.to.", _/binary>> = Front} <- Bypasses],
    lists:foreach(fun repoint/1, Bypasses),
    null.

%% Changes the type of each exchange in place. Deleting an exchange and declaring it again would leave a gap
%% in which publishes fail, and a longer gap in which they miss the bindings that are not back yet.
retype(Exchanges, _Nodes) ->
    lists:foreach(fun retype/1, Exchanges),
    null.

exchange(Exchange) ->
    {resource, VHost, exchange, Name} = element(2, Exchange),
    #{vhost => VHost, name => Name, type => element(3, Exchange), internal => element(6, Exchange),
      arguments => texts([<<"x-delayed-type">>, <<"alternate-exchange">>], element(7, Exchange))}.

queue(Queue) ->
    {resource, VHost, queue, Name} = amqqueue:get_name(Queue),
    #{vhost => VHost, name => Name, arguments => queue_arguments(Name, amqqueue:get_arguments(Queue))}.

%% The arguments of xdelay's own queues show which version declared them.
queue_arguments(<<"x-delayed", _/binary>>, Table) ->
    maps:from_list([{Key, Value} || {Key, Type, Value} <- Table, Type =:= longstr orelse is_integer(Value)]);
queue_arguments(_, Table) ->
    texts([<<"x-dead-letter-exchange">>], Table).

%% The binding's routing key is left out, because it need not be UTF-8.
binding({binding, {resource, VHost, _, Source}, _, {resource, _, Kind, Destination}, _}) ->
    #{vhost => VHost, source => Source, destination => Destination, destination_type => Kind}.

policy(Policy) ->
    Definition = rabbit_data_coercion:to_map(proplists:get_value(definition, Policy)),
    (only([vhost, name, pattern, 'apply-to', priority], Policy))#{definition => Definition}.

operator_policy(Policy) ->
    (only([vhost, name], Policy))#{component => operator_policy, value => policy(Policy)}.

shovel(Shovel) ->
    Keys = [<<"src-uri">>, <<"src-exchange">>, <<"dest-uri">>, <<"dest-exchange">>, <<"dest-address">>],
    (only([vhost, name, component], Shovel))#{value => only(Keys, proplists:get_value(value, Shovel))}.

texts(Keys, Table) ->
    only(Keys, [{Key, Value} || {Key, longstr, Value} <- Table]).

only(Keys, Pairs) ->
    maps:with(Keys, rabbit_data_coercion:to_map(Pairs)).

exempt(#{<<"kind">> := Kind, <<"vhost">> := VHost, <<"name">> := Name, <<"pattern">> := Pattern,
         <<"definition">> := Definition, <<"priority">> := Priority}) ->
    Set = case Kind of
        <<"policy">> -> fun rabbit_policy:set/7;
        <<"operator_policy">> -> fun rabbit_policy:set_op/7
    end,
    ok = Set(VHost, Name, Pattern, maps:to_list(Definition), Priority, <<"queues">>, user()).

%% Waits until a front has its queue. xdelay has only just been told of its fronts, and a front without a
%% queue would drop messages.
await_front({resource, VHost, _, Name}, 0) ->
    throw(io_lib:format(
        "xdelay has not made the front \"~ts\" in vhost \"~ts\", so the broker was not changed. Is xdelay "
        "connected to this broker, with rights in that vhost? Its log says more", [Name, VHost]));
await_front(Front, TriesLeft) ->
    case rabbit_binding:list_for_source(Front) of
        [] -> timer:sleep(100), await_front(Front, TriesLeft - 1);
        _ -> ok
    end.

%% The new binding is added before the old one is removed, so a message that passes in between is duplicated
%% and not lost.
repoint(#{<<"kind">> := <<"binding">>, <<"vhost">> := VHost, <<"name">> := Name, <<"from">> := From, <<"to">> := To}) ->
    [Source, Old, New] = [rabbit_misc:r(VHost, exchange, Exchange) || Exchange <- [Name, From, To]],
    [begin bind(setelement(4, Binding, New)), unbind(Binding) end
     || Binding <- rabbit_binding:list_for_source_and_destination(Source, Old)];
repoint(#{<<"kind">> := Kind, <<"vhost">> := VHost, <<"name">> := Name, <<"to">> := To}) ->
    {Component, Path} = case Kind of
        <<"dead-letter-policy">> -> {<<"policy">>, [<<"definition">>, <<"dead-letter-exchange">>]};
        <<"alternate-policy">> -> {<<"policy">>, [<<"definition">>, <<"alternate-exchange">>]};
        <<"shovel">> -> {<<"shovel">>, [<<"dest-exchange">>]}
    end,
    Value = put_at(Path, To, rabbit_runtime_parameters:value(VHost, Component, Name)),
    ok = rabbit_runtime_parameters:set_any(VHost, Component, Name, Value, user()).

put_at([], Value, _) ->
    Value;
put_at([Key | Path], Value, Map) when is_map(Map) ->
    Map#{Key := put_at(Path, Value, map_get(Key, Map))};
put_at([Key | Path], Value, Pairs) ->
    lists:keystore(Key, 1, Pairs, {Key, put_at(Path, Value, proplists:get_value(Key, Pairs))}).

retype(#{<<"vhost">> := VHost, <<"exchange">> := Exchange, <<"to">> := TypeName}) ->
    Name = rabbit_misc:r(VHost, exchange, Exchange),
    Type = rabbit_exchange:check_type(TypeName),
    Type =:= direct andalso index_direct(Name),
    ok = rabbit_db_exchange:update(Name, fun(Record) -> setelement(3, Record, Type) end),
    %% The index is rebuilt a second time, in case a binding was added or removed in the meantime.
    Type =:= direct andalso index_direct(Name),
    Type =:= topic andalso index_topic(Name).

%% With Mnesia, a direct exchange routes by an index that the broker keeps for that type alone.
index_direct(Name) ->
    rabbit_khepri:is_enabled() orelse rabbit_mnesia:execute_mnesia_transaction(fun() ->
        Routes = mnesia:match_object(rabbit_route, {route, {binding, Name, '_', '_', '_'}, '_'}, write),
        Wanted = [rabbit_binding:index_route(Route) || Route <- Routes],
        Present = mnesia:match_object(rabbit_index_route, {index_route, {Name, '_'}, '_', '_'}, write),
        [mnesia:write(rabbit_index_route, Row, write) || Row <- Wanted -- Present],
        [mnesia:delete_object(rabbit_index_route, Row, write) || Row <- Present -- Wanted]
    end).

%% Some RabbitMQ releases leave a plugin exchange's bindings out of the topic index, so that the exchange
%% routes nothing. With Khepri, binding them again adds them to the index, and a temporary twin binding keeps
%% an auto-delete exchange alive meanwhile. With Mnesia they are written directly, because unbinding one that
%% the index lacks would corrupt its counts.
index_topic(Name) ->
    Missing = [Binding || {binding, _, Key, Destination, _} = Binding <- rabbit_binding:list_for_source(Name),
                          not lists:member(Destination, rabbit_db_topic_exchange:match(Name, Key, #{}))],
    [case rabbit_khepri:is_enabled() of
         true ->
             Twin = setelement(5, Binding, [{user(), bool, true} | element(5, Binding)]),
             bind(Twin), unbind(Binding), bind(Binding), unbind(Twin);
         false ->
             ok = rabbit_db_topic_exchange:set(Binding)
     end || Binding <- Missing].

bind(Binding) -> ok = rabbit_binding:add(Binding, user()).
unbind(Binding) -> ok = rabbit_binding:remove(Binding, user()).

%% The broker logs each change under this user name.
user() -> <<"xdelay-migrate">>.
